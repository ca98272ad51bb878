"""A worker's side of an order: brings the inputs, runs the stage as a local build would, and pushes the outputs."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from modelkiln_runtime.errors import KilnError
from pipeline.cache import eviction
from pipeline.cache.local import FORMAT_VERSION, CacheEntry, StepCache, lay_out
from pipeline.cache.remote import RemoteCache
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Unusable
from pipeline.cluster.messages import Offer, Order, OrderEvent, own_code, signer
from pipeline.digests import ABSENT
from pipeline.execute.job import Job, cause_of
from pipeline.execute.local import LocalExecutor, gpus_of
from pipeline.execute.scheduling import Capacity
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.target.fork_servers import Cancelled, ForkServers
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.messages import Update, encode_event, unpack
from stages.protocol.params import flatten, relocated

_WATCH_INTERVAL_S = 0.25
_LOG_BYTES = 1 << 18  # the most that goes through the scheduler in one interval; the end is what is kept


class OrderRunner:
    def __init__(self, projects: list[Project], settings: Settings, jobs: int, say: Callable[[str], None]) -> None:
        self._projects, self._settings, self._say = projects, settings, say
        self._servers, self._is_closed = ForkServers(), False
        self._capacity = Capacity(jobs, idle_bytes=self._servers.idle_bytes)
        self._gpus = {project: gpus_of(project, self._servers, say) for project in projects}
        toolchains = {project.target.name: project.toolchains.found_here() for project in projects}
        self.offer = Offer(own_code(projects[0].digests), signer(settings), toolchains)
        self.resources = {
            self.offer.resource(toolchains[project.target.name]): 1 if project.target.gpus else jobs
            for project in projects
        }

    def close(self) -> None:
        self._is_closed = True
        self._servers.close()

    def serve(
        self, order: Order, name: str, send: Callable[[OrderEvent], None], is_wanted: Callable[[], bool]
    ) -> OrderEvent:
        """Returns the last event. Raises Cancelled once the order is no longer wanted, or this worker closes."""
        remote = RemoteCache(self._settings, self._say)  # a new one, as a cache that was down may be back
        try:
            with tempfile.TemporaryDirectory(prefix="modelkiln-", ignore_cleanup_errors=True) as folder:
                provisional = self._serve(order, _job(order, folder, name, send), remote, send, is_wanted)
            return OrderEvent(order.id, done=True, provisional=provisional)
        except Unusable as error:
            return OrderEvent(order.id, cache_trouble=f"the worker {name} cannot use {self._settings.shown} ({error})")
        except (KilnError, OSError) as error:
            failure = error.failure if isinstance(error, StageFailed) else StageFailure(cause_of(error))
            return OrderEvent(order.id, failure=replace(failure, cause=f"{failure.cause} (on the worker {name})"))

    def _serve(
        self,
        order: Order,
        job: Job,
        remote: RemoteCache,
        send: Callable[[OrderEvent], None],
        is_wanted: Callable[[], bool],
    ) -> str | None:
        """Returns why the outputs are provisional, if they are."""
        project = self._project_for(job)
        present = {name: digest for name, digest in order.key.inputs.items() if digest != ABSENT}
        if not lay_out(present, job.step.inputs, lambda digest, path: _bring(project.cache, remote, digest, path)):
            raise Unusable("an input did not arrive")
        stop = threading.Event()

        def watch() -> None:
            if not is_wanted():
                stop.set()
                self._servers.cancel(job.log)

        with _relaying(job.log, lambda text: send(OrderEvent(order.id, log=text)), watch):
            result = LocalExecutor(project, self._servers, self._capacity, self._gpus[project], remote, stop).execute(
                job
            )
        if self._is_closed:  # the exit empties the folder, so `result` may lack some outputs
            raise Cancelled
        entry = CacheEntry(FORMAT_VERSION, order.entry_key(result.provisional), result.digests, result.seconds)
        if not result.provisional:
            with contextlib.suppress(OSError):  # the next step is likely to need these outputs
                project.cache.store(entry, job.outputs)
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda name: remote.push_cache_file(name, project.cache.folder), result.cache_files))
        remote.push(entry, job.outputs)
        eviction.collect(project.cache.folder, project.registry.settings.cache.max_gib)
        return result.provisional

    def _project_for(self, job: Job) -> Project:
        for project in self._projects:
            if project.used_by(job.step, project.toolchains.found_here()) == job.key.toolchain:
                # Its processes hold the modules that they imported, whatever is on disk now.
                if own_code(project.digests) != self.offer.code:
                    raise KilnError("modelkiln's code has changed since the worker started: restart it")
                return project
        raise KilnError("the worker has no such toolchain")


def _job(order: Order, folder: str, name: str, send: Callable[[OrderEvent], None]) -> Job:
    flat = flatten(params := unpack(order.packed))
    paths = {each: f"{folder}/{index}" for index, each in enumerate(flat.inputs | flat.outputs)}
    step = Step(order.task, relocated(params, paths))

    def started() -> None:
        send(OrderEvent(order.id, started=name, log=f"on the worker {name}\n".encode()))

    def on_update(update: Update) -> None:
        send(OrderEvent(order.id, update=encode_event(update)))

    return Job(
        step, order.key, step.outputs, folder, f"{folder}/log", order.timeout_s, started, on_update, order.affinity
    )


def _bring(cache: StepCache, remote: RemoteCache, digest: str, path: str) -> bool:
    """It goes through the local cache, so that a model's file is downloaded once for all of its steps."""
    if cache.copy_out(digest, path):
        return True
    if not remote.download(digest, path):
        return False
    with contextlib.suppress(OSError):
        cache.copy_in(digest, path)
    return True


@contextlib.contextmanager
def _relaying(log: str, send: Callable[[bytes], None], watch: Callable[[], None]) -> Iterator[None]:
    """Sends the log as it grows, and calls `watch` as often."""
    ended = threading.Event()

    def relay() -> None:
        with open(log, "a+b") as file:
            file.seek(0)
            while True:
                is_last = ended.wait(_WATCH_INTERVAL_S)
                if text := file.read():
                    send(text[-_LOG_BYTES:])
                if is_last:
                    return
                watch()

    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
