"""prepare:<model>:<component>: prepares a graph, and checks that the rewrites kept what it computes."""

from modelkiln_runtime.run import samples
from stages.prepare import stage as prepare
from stages.protocol.compile import WHOLE, Prepare
from stages.protocol.messages import Context
from stages.reference.opened import Opened, check


def run(params: Prepare, context: Context) -> None:
    prepare.run(params, context)
    original = Opened(params.normalized.path, params.source.path)
    prepared = Opened(params.parts.path / WHOLE, (params.prepared or params.source).path)
    check(original, prepared, samples.sample(params.signature.read()))
