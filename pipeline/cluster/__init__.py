"""Running steps on a dask.distributed cluster. Only `scheduler` and `worker` import dask."""

import contextlib
from collections.abc import Iterator

from modelkiln_runtime.errors import KilnError


@contextlib.contextmanager
def needing_dask() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise KilnError(f"a cluster needs {error.name}: run `pip install 'modelkiln[cluster]'`") from None
