"""Serves a job by having a worker run its stage. Inputs and outputs travel through the remote cache."""

import contextlib
import threading
import uuid
from collections.abc import Iterator

from modelkiln_runtime.errors import KilnError
from pipeline.cache.remote import RemoteCache
from pipeline.cache.settings import SIGNING_KEY
from pipeline.cache.timeouts import Unusable
from pipeline.cluster import messages
from pipeline.cluster.messages import Offer, Order, OrderEvent
from pipeline.cluster.scheduler import Scheduler
from pipeline.execute.job import Job, JobResult
from pipeline.execute.outcome import State
from pipeline.project import Project
from pipeline.target.fork_servers import Cancelled
from pipeline.target.toolchain import mismatch
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Note, Progress, decode_event, pack
from stages.protocol.params import Uses, relocated


class ClusterExecutor:
    def __init__(self, project: Project, address: str, remote: RemoteCache, stop: threading.Event) -> None:
        self._target, self._remote, self._stop = project.target.name, remote, stop
        self._toolchain = project.toolchains[Uses.DEVICE]
        self._own = Offer(messages.own_code(project.digests), messages.signer(remote.settings), {})
        self._resource = self._own.resource(self._toolchain)
        self._running, self._state = 0, threading.Condition()
        self._scheduler = Scheduler(address)
        try:
            self.slots()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._scheduler.close()

    def slots(self) -> int:
        """How many steps the suitable workers run at once. It fails if there is none."""
        if slots := self._scheduler.slots(self._resource):
            return slots
        address = self._scheduler.address
        reasons = [f"\n  {name}: {self._unsuitable(offer)}" for name, offer in self._scheduler.offers().items()]
        raise KilnError(
            f"no worker at {address} can build the target {self._target}: "
            f"start one with `modelkiln worker {address}`{''.join(reasons)}"
        )

    def _unsuitable(self, offer: Offer | None) -> str:
        if offer is None:
            return "it is not a worker of this modelkiln"
        if offer.code != self._own.code:
            return "its modelkiln's code differs from this one's"
        if offer.signer != self._own.signer:
            return f"its {SIGNING_KEY} differs"
        if theirs := offer.toolchains.get(self._target):
            return f"its toolchain differs ({mismatch(self._toolchain, theirs)})"
        return f"it builds only {', '.join(offer.toolchains)}"

    def execute(self, job: Job) -> JobResult | None:
        if (
            job.step.params.uses is not Uses.DEVICE or not job.step.params.cached
        ):  # they are quick, or work on this machine's files
            return None
        try:
            order, last = self._attempt(job, trust_size=True)
            if last.cache_trouble and self._remote.files.answers():  # an input that was there already may be damaged
                self._remote.distrust(job.key.inputs.values())
                order, last = self._attempt(job, trust_size=False)
            if last.done and (entry := self._remote.restore(order.entry_key(last.provisional), job.outputs)):
                return JobResult(State.BUILT, entry.outputs, entry.seconds, provisional=last.provisional)
            trouble = last.cache_trouble or "the worker's outputs did not arrive"
        except Unusable as error:
            trouble = f"the inputs cannot be sent ({error})"
        if not self._remote.files.answers():
            return None  # it has warned, and the build goes on here
        raise KilnError(f"{trouble}: the build and its workers must read and write one remote cache")

    def _attempt(self, job: Job, trust_size: bool) -> tuple[Order, OrderEvent]:
        """Returns the order, and the worker's last event about it."""
        self._remote.upload(job.step.inputs, job.key.inputs, trust_size)
        names = {name: name for name in job.step.inputs | job.outputs}
        packed = pack(relocated(job.step.params, names))
        with self._slot():
            order = Order(uuid.uuid4().hex, job.step.name, job.key, packed, job.seconds_left(), job.affinity)
            last = self._follow(job, order)
        if last.failure:
            raise StageFailed(last.failure)
        return order, last

    def _follow(self, job: Job, order: Order) -> OrderEvent:
        worker = None
        with contextlib.closing(self._scheduler.events(order, self._resource, self.slots)) as events:
            while True:
                event = next(events)
                if event.started:
                    job.started()
                    if worker:
                        job.on_update(Note(f"{worker} is gone, so it runs again on {event.started}"))
                    worker = event.started
                if event.update and isinstance(update := decode_event(event.update), Progress | Note):
                    job.on_update(update)
                if event.log:
                    with open(job.log, "ab") as log:
                        log.write(event.log)
                if event.done or event.failure or event.cache_trouble:
                    return event

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        """dask would queue the surplus at once on particular workers, while others fell idle."""
        with self._state:
            while self._running >= self.slots():
                self._state.wait(1)  # a worker may join
            if self._stop.is_set():
                raise Cancelled
            self._running += 1
        try:
            yield
        finally:
            with self._state:
                self._running -= 1
                self._state.notify_all()
