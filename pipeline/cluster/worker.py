"""A dask worker that serves orders. All that it says goes out as events, over the connection that it opened itself."""

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from typing import Any

import distributed
import msgspec
from distributed.exceptions import Reschedule

from modelkiln_runtime.errors import KilnError
from pipeline.cluster.messages import NAME, Order, OrderEvent
from pipeline.cluster.orders import OrderRunner
from pipeline.cluster.scheduler import CONNECT_TIMEOUT_S, connecting
from pipeline.target.fork_servers import Cancelled

_JOIN_TIMEOUT_S = 6 * CONNECT_TIMEOUT_S  # it may have been started together with its scheduler


class _Worker(distributed.Worker):
    def __init__(self, address: str, runner: OrderRunner, say: Callable[[str], None], **settings: Any) -> None:
        super().__init__(address, **settings)
        self._runner, self._say = runner, say

    def serve_order(self, text: bytes) -> None:
        """Each task that a build submits calls this."""
        order, task = msgspec.json.decode(text, type=Order), self.state.tasks[self.get_current_task()]

        def send(event: OrderEvent) -> None:
            self.log_event(NAME, {"event": msgspec.json.encode(event).decode()})

        try:  # dask cannot interrupt a task: it only marks it
            last = self._runner.serve(order, str(self.name), send, lambda: task.state != "cancelled")
        except Cancelled:
            self._say(f"stopped  {order.task}")
            raise Reschedule from None
        cause = last.failure.cause if last.failure else last.cache_trouble
        self._say(f"built    {order.task}" if last.done else f"failed   {order.task}: {cause}")
        send(last)


def work(address: str, host: str, jobs: int, runner: OrderRunner, say: Callable[[str], None]) -> None:
    """Returns when it is interrupted."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-", ignore_cleanup_errors=True) as folder:
        asyncio.run(_work(address, host, jobs, runner, say, folder))


async def _work(
    address: str, host: str, jobs: int, runner: OrderRunner, say: Callable[[str], None], folder: str
) -> None:
    offer = msgspec.json.encode(runner.offer).decode()
    with connecting(address, "worker"):
        worker = _Worker(
            address,
            runner,
            say,
            name=f"{socket.gethostname()}-{os.getpid()}",
            host=host,
            dashboard_address="127.0.0.1:0",  # dask serves a status page even with no dashboard
            nthreads=jobs,
            resources=dict(runner.resources),
            startup_information={NAME: lambda worker: offer},
            memory_limit=0,  # stages have processes of their own
            local_directory=folder,
            death_timeout=_JOIN_TIMEOUT_S,
        )
        await worker
    say(f"{worker.name} joined {address}, and builds {', '.join(runner.offer.toolchains)}")
    interrupted = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    ends = [asyncio.create_task(end) for end in (interrupted.wait(), worker.finished())]  # type: ignore[no-untyped-call]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await worker.close(executor_wait=False)  # first, so that the scheduler gives its steps to others
    runner.close()
    if not interrupted.is_set():
        raise KilnError(f"the scheduler at {address} is gone")
