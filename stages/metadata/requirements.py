"""metadata:<model>:capabilities: refuses, before any compile, what the target's tinygrad cannot give."""

from modelkiln_runtime.errors import KilnError
from stages.protocol.capabilities import RequireCapabilities
from stages.protocol.messages import Context


def run(params: RequireCapabilities, context: Context) -> None:
    disabled = params.capabilities.read().disabled
    for capability, needed_by in params.needed_by.items():
        if why := disabled.get(capability):
            raise KilnError(
                f"{needed_by} needs the capability `{capability}`, which is off ({why}): "
                "leave that out of the registry, or give the target another `tinygrad`"
            )
