"""The way in to `kernels`, which cannot even be imported under another tinygrad than the tested one."""

from collections.abc import Iterator
from contextlib import contextmanager

from stages.internals.tested import is_tested
from stages.request import Request


def optimizes(request: Request) -> bool:
    return bool(request.params.get("optimize")) and is_tested()


@contextmanager
def kernel_options(request: Request) -> Iterator[list[str]]:
    """Kernels that are lowered inside get our options and the tuning file's, if the request asks for `optimize`.

    Afterwards, the list that it gave holds their keys.
    """
    keys: list[str] = []
    if not optimizes(request):
        yield keys
        return
    from stages.internals.kernels.hook import Chooser, choosing, kernel_key

    chooser = Chooser(request.params.get("tuning", {}))
    with choosing(chooser.choose):
        yield keys
    keys += sorted(map(kernel_key, chooser.chosen))
