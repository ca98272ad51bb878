"""OpenCL kernels in tinygrad's manner, with their arguments. As a script, it runs them on a real OpenCL driver."""

import sys

import numpy as np

_SAMPLER = "const sampler_t smp = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;"
GROUPS, SIZE = (2, 3, 1), (4, 2, 1)
SOURCES = {
    # Past every edge, and from float16 to float32.
    "textures": f"""__kernel void blur(write_only image2d_t out, read_only image2d_t in) {{
      {_SAMPLER}
      int x = get_global_id(0), y = get_global_id(1);
      float4 sum = read_imagef(in, smp, (int2)(x - 1, y + 1)) + 2.0f * read_imagef(in, smp, (int2)(x + 2, y - 1));
      write_imagef(out, (int2)(x, y), (float4)(exp2(sum.x), sin(sum.y), sqrt(sum.z * sum.z), trunc(sum.w)));
    }}""",
    # Two shared arrays, and barriers in a loop, across which each thread keeps a value.
    "barriers": """__kernel void rotate_sums(__global float* out, __global float* in) {
      __attribute__ ((aligned (16))) __local float ring[8];
      __attribute__ ((aligned (16))) __local int owners[8];
      int own = get_local_id(1) * 4 + get_local_id(0), at = (get_group_id(1) * 2 + get_group_id(0)) * 8 + own;
      float value = *(in + at);
      *(owners + own) = own;
      for (int round = 0; round < 3; round++) {
        *(ring + own) = value;
        barrier(CLK_LOCAL_MEM_FENCE);
        value = 0.5f * value + *(ring + *(owners + (own + 1) % 8));
        barrier(CLK_LOCAL_MEM_FENCE);
      }
      *(out + at) = value + as_uint(1.0f) / 0x3f800000u;
    }""",
}


def arguments(name):
    """The output, and the input."""
    shape, dtype = ((6, 8, 4), np.float16) if name == "textures" else ((48,), np.float32)
    return np.zeros(shape, np.float32), np.random.default_rng(0).normal(size=shape).astype(dtype)


if __name__ == "__main__":
    import pyopencl as cl

    queue = cl.CommandQueue(context := cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    flags, results = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, {}
    for name, source in SOURCES.items():
        arrays = arguments(name)
        if name == "textures":
            kinds = cl.channel_type.FLOAT, cl.channel_type.HALF_FLOAT
            formats = [cl.ImageFormat(cl.channel_order.RGBA, kind) for kind in kinds]
            memories = [
                cl.create_image(context, flags, kind, (8, 6), hostbuf=each)
                for kind, each in zip(formats, arrays, strict=True)
            ]
        else:
            memories = [cl.Buffer(context, flags, hostbuf=each) for each in arrays]
        cl.Program(context, source).build(cache_dir=False).all_kernels()[0](
            queue, GROUPS, SIZE, *memories, g_times_l=True
        )
        cl.enqueue_copy(
            queue, arrays[0], memories[0], **({"origin": (0, 0), "region": (8, 6)} if name == "textures" else {})
        )
        results[name] = arrays[0]
    np.savez(sys.argv[1], **results)
