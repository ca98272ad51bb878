"""A build's connection to a dask scheduler."""

import contextlib
import logging
import queue
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from operator import methodcaller
from typing import Any

import distributed
import msgspec
from dask.task_spec import Task
from distributed.versions import VersionMismatchWarning

from modelkiln_runtime.errors import KilnError
from pipeline.cluster.messages import NAME, Offer, Order, OrderEvent
from pipeline.target.fork_servers import Cancelled

CONNECT_TIMEOUT_S = 5
_POLL_S = 0.5


@contextlib.contextmanager
def connecting(address: str, role: str) -> Iterator[None]:
    """dask's own logs would only repeat the error, at length."""
    logging.disable(logging.ERROR)
    try:
        if address.startswith("tls") and not distributed.Security().get_connection_args(role)["ssl_context"]:
            raise ValueError(f"no certificate is set for a {role}")  # a client would hang at exit after its own error
        yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        advice = "dask's TLS settings" if address.startswith("tls") else "that it runs"
        cause = str(root).rpartition(">: ")[2].partition("\n")[0] or type(root).__name__
        raise KilnError(f"cannot join the scheduler at {address} ({cause}): check the address, and {advice}") from None


class Scheduler:
    def __init__(self, address: str) -> None:
        self.address = address
        self._inboxes: dict[str, queue.SimpleQueue[OrderEvent]] = {}
        self._asking = threading.Lock()
        self._workers: dict[str, Any] = {}
        self._asked = float("-inf")
        self._closed = False
        # dask compares many versions, but only its own have to agree.
        warnings.filterwarnings("ignore", r"(?s)(?!.*\| (dask|distributed) )", VersionMismatchWarning)
        with connecting(address, "client"):
            self._client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
            self._client.subscribe_topic(NAME, self._deliver)

    def close(self) -> None:
        """The scheduler then drops this build's orders, and the workers kill their stages."""
        if not self._closed:
            self._closed = True
            self._client.close(timeout=CONNECT_TIMEOUT_S)

    def offers(self) -> dict[str, Offer | None]:
        """Each worker's offer, or None if it is not a `modelkiln worker` or is one of another format."""
        offers = {str(worker["name"]): worker.get(NAME) for worker in self._current()}
        return {name: msgspec.json.decode(text, type=Offer) if text else None for name, text in offers.items()}

    def slots(self, resource: str) -> int:
        return sum(int(worker["resources"].get(resource, 0)) for worker in self._current())

    def _current(self) -> list[dict[str, Any]]:
        with self._asking:
            if self._closed:
                raise Cancelled
            if self._client.status != "running":
                raise KilnError(f"the scheduler at {self.address} is gone: start it, and run again")
            if time.monotonic() - self._asked > _POLL_S:
                self._workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
                self._asked = time.monotonic()
            return list(self._workers.values())

    def events(self, order: Order, resource: str, check: Callable[[], object]) -> Generator[OrderEvent, None, None]:
        """Submits an order and yields its events. dask would wait for ever, so `check` runs in each silence."""
        # The scheduler unpickles a task, under any Python and with only dask. So it holds no code or name of ours.
        serve, worker = methodcaller("serve_order", msgspec.json.encode(order)), Task(None, distributed.get_worker)
        inbox = self._inboxes.setdefault(order.id, queue.SimpleQueue())
        key = f"modelkiln-{order.id}"
        try:
            future = self._client.submit(serve, worker, key=key, resources={resource: 1})
        except Exception:  # dask has no one exception for a connection that has just closed
            check()
            raise
        try:
            while True:
                try:
                    yield inbox.get(timeout=_POLL_S)
                except queue.Empty:
                    check()
                    if future.status in ("error", "cancelled"):
                        raise KilnError(_loss(future)) from None
        finally:
            del self._inboxes[order.id]
            future.release()

    def _deliver(self, stamped: tuple[float, dict[str, Any]]) -> None:
        event = msgspec.json.decode(stamped[1]["event"], type=OrderEvent)
        if inbox := self._inboxes.get(event.id):  # the other events belong to other builds
            inbox.put(event)


def _loss(future: Any) -> str:
    if future.status == "cancelled":
        return "the scheduler dropped it: run again"
    if isinstance(error := future.exception(), distributed.KilledWorker):
        return "every worker that ran it died, perhaps for lack of memory: see what they printed"
    return f"its worker failed with {error!r}"
