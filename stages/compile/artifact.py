"""How later stages load what a compile left."""

from modelkiln_runtime.format import containers
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.unit import Unit
from stages.protocol.compile import Compiled


def load_unit(compiled: Compiled, tools: Toolchain) -> Unit:
    capture = compiled.capture.read()
    with compiled.artifact.path.open("rb") as file:
        return Unit(containers.load(file, capture.container), capture.signature, tools)
