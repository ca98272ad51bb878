"""The way in to `kernels`, which cannot even be imported under another tinygrad than the tested one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from stages.channel import channel
from stages.internals.tested import TESTED_VERSION, is_tested
from stages.request import Request


def optimizes(request: Request) -> bool:
    return bool(request.params.get("optimize")) and is_tested()


@contextmanager
def kernel_options(request: Request) -> Iterator[None]:
    """Kernels that are lowered inside get our options and the tuning file's, if the request asks for `optimize`.

    Their keys go to the output `kernels`, from which the pipeline learns which entries the artifact depends on.
    """
    keys = []
    if optimizes(request):
        from stages.internals.kernels.hook import Chooser, choosing, kernel_key

        chooser = Chooser(request.params.get("tuning", {}))
        with choosing(chooser.choose):
            yield
        keys = sorted(map(kernel_key, chooser.chosen))
    else:
        if request.params.get("optimize"):
            channel.note(f"built without optimisation or tuning, which were tested only with tinygrad {TESTED_VERSION}")
        yield
    if "kernels" in request.outputs:
        request.outputs["kernels"].write_text(json.dumps(keys))
