"""Running steps on a dask.distributed cluster. Only `scheduler` and `worker` import dask."""

import contextlib
from collections.abc import Iterator

from modelkiln_runtime.errors import KilnError
from stages.protocol.extras import install_hint


@contextlib.contextmanager
def needing_dask() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise KilnError(f"a cluster needs {error.name}: {install_hint('cluster')}") from None
