"""validate:<model>:together: with a tinygrad that we have not tested, all of a model's units in one process.

Pickles from separate processes can silently share buffers once they are loaded into one. What prevents that reaches
into tinygrad's internals, so on another tinygrad it has to be seen to work.
"""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import buffers, samples
from stages.compile.artifact import load_unit, open_device_for
from stages.protocol.messages import Context
from stages.protocol.validate import ValidateTogether


def run(params: ValidateTogether, context: Context) -> None:
    open_device_for(context, params.units.values())
    loaded = {name: load_unit(compiled, context.tools) for name, compiled in params.units.items()}
    for order in (list(loaded), list(reversed(loaded))):
        results = {}
        for name in order:
            unit = loaded[name]
            unit.write(samples.sample(unit.signature))
            results[name] = unit.call()
        for name, tensors in results.items():  # results are read last, to catch one that another unit overwrote
            digest = samples.digest({output: buffers.read(tensor) for output, tensor in tensors.items()})
            if digest != params.units[name].capture.read().digest:
                others = ", ".join(other for other in loaded if other != name)
                raise KilnError(
                    f"together: {name} is right alone, but computes differently once loaded with {others}. "
                    "This tinygrad lets separate pickles share buffers: build with another commit of it"
                )
    params.passed.write({name: params.units[name].artifact.sha256 for name in loaded})
