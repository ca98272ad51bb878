"""The optimised warps against the plain ones, on matrices that no camera has."""

SCRIPT = """
    import numpy as np
    from tinygrad import Tensor
    from modelkiln_runtime.format.camera import nv12_layout
    from stages.accelerate.kernels.hook import Chooser, choosing
    from stages.compile.warp import driving_warp, monitoring_warp

    camera, size = (38, 22), (44, 26)
    frames = np.random.default_rng(0).integers(17, 256, (2, nv12_layout(*camera).size), np.uint8)
    frame, big_frame = (Tensor(values).realize() for values in frames)
    ties_and_edges = [[1, 0, -2.5], [0, 1, -1.5], [0, 0, 1]]
    horizon = [[1, 0, 0], [0, 1, 0], [0.125, 0, -2]]
    huge = [[2.0**100, 0, 0], [0, -(2.0**100), 0], [0, 0, 1]]
    matrices = [ties_and_edges, horizon, huge, *(np.full((3, 3), value) for value in (0, np.nan, np.inf))]

    def outputs(optimize):
        for matrix in matrices:
            tfm = Tensor(np.array(matrix, np.float32), device="NPY")
            yield driving_warp(camera, size, "CPU", optimize)(tfm, tfm, frame, big_frame).numpy()
            yield monitoring_warp(camera, size, "CPU", optimize)(frame, tfm).numpy()

    plain = list(outputs(False))
    with choosing(Chooser().choose):
        for expected, found in zip(plain, outputs(True), strict=True):
            np.testing.assert_array_equal(found, expected)
    print(min(image.min() for image in plain[::2]), plain[1].min())
"""


def test_both_give_the_same_bytes_and_read_only_the_frame(kiln, plain_tinygrad):
    driving, monitoring = map(int, kiln.python(SCRIPT, **plain_tinygrad).split())
    assert driving >= 17, "a pixel was not taken from the frame"
    assert monitoring == 16
