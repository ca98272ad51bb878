"""validate:<model>:together: with a tinygrad that we have not tested, all of a model's units in one process.

Pickles from separate processes can silently share buffers once they are loaded into one. What prevents that reaches
into tinygrad's internals, so on another tinygrad it has to be seen to work.
"""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.run import buffers, samples
from stages.backend.device import open_toolchain
from stages.compile.artifact import capture_of, unit_of
from stages.protocol.request import Request


def run(request: Request) -> None:
    open_toolchain(request)
    loaded = {name: unit_of(request, name) for name in request.inputs_named("artifact")}
    for order in (list(loaded), list(reversed(loaded))):
        results = {}
        for name in order:
            unit = loaded[name]
            unit.write(samples.sample(unit.signature))
            results[name] = unit.call()
        for name, tensors in results.items():  # only now, so that a unit which overwrites another's result is found
            digest = samples.digest({output: buffers.read(tensor) for output, tensor in tensors.items()})
            if digest != capture_of(request, name).digest:
                others = ", ".join(other for other in loaded if other != name)
                raise KilnError(
                    f"together: {name} is right alone, but computes differently once loaded with {others}. "
                    "This tinygrad lets separate pickles share buffers: build with another commit of it"
                )
    records.write(request.outputs["together"], {name: request.digests[f"artifact:{name}"] for name in loaded})
