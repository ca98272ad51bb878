"""The one folder that modelkiln writes to on a device. Everything in it can be made again.

files/     inputs, outputs and code, by hash
packages/  our code and tinygrad, copied from those files
results/   what finished jobs made, until the pipeline has taken it
cache/     kernels and templates
home/      what Python, drivers and compilers keep for themselves
work/      the running job
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.files import file_sha256, read_sealed, remove, signature, write_sealed
from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import Blob
from pipeline.ssh.transfer import BlobStore
from pipeline.ssh.wire import DeviceRefused, FileList, Finished, Open

CACHE, WORK = "cache", "work"
INPUTS, OUTPUTS, SCRATCH, LOG = f"{WORK}/in", f"{WORK}/out", f"{WORK}/scratch", f"{WORK}/log"
_MARK = ".modelkiln"  # a folder without this file is somebody else's, and nothing may be evicted from it
_PACKAGES = "packages"
_LASTING_FOLDERS = ("files", _PACKAGES, "results", CACHE, "home")
_OUR_FILE_NAME = re.compile(r"\.?[0-9a-f]{16,}(\.(partial|tmp|lock|db|db-\w+))?")  # home/ may hold any name
_SPARE_BYTES = 32 << 20  # left free on the disk, for what a stage writes besides its outputs


class DeviceFolder:
    """A caller must hold the file `lock` while it changes the folder."""

    def __init__(self, opened: Open) -> None:
        self.path = os.path.abspath(os.path.expanduser(opened.folder))
        self._limit, self._where = opened.limit_bytes, f"{self.path} on {opened.host}"
        self._host = opened.host
        self.lock, self.blobs = f"{self.path}/{_MARK}", BlobStore(f"{self.path}/files")
        self.bytecode = f"{self.path}/home/python"
        self._checked: dict[Blob, tuple[int, ...]] = {}

    def claim(self) -> None:
        os.makedirs(self.path, exist_ok=True)
        if set(os.listdir(self.path)) - {"lost+found"} and not _is_empty_file(self.lock):
            raise DeviceRefused(f"{self._where} holds other files: give the target's `ssh` a `folder` of its own")
        Path(self.lock).touch()

    def environment(self) -> dict[str, str]:
        """Keeps whatever a stage starts from writing anywhere else."""
        return {"HOME": f"{self.path}/home", "TMPDIR": f"{self.path}/{SCRATCH}"}

    def package(self, listing_file: Blob) -> str:
        """Returns the folder to import a package from. Its name is a hash of its files."""
        return f"{self.path}/{_PACKAGES}/{listing_file.sha256}"

    def is_checked(self, listing_file: Blob) -> bool:
        """Whether this connection has seen the package whole, and nobody has replaced it since."""
        folder = self.package(listing_file)
        return os.path.isdir(folder) and self._checked.get(listing_file) == signature(os.stat(folder))

    def check(self, listing_file: Blob, listing: FileList) -> bool:
        """Returns whether an earlier connection's copy of the package is whole. Hashing is quicker than copying."""
        folder = self.package(listing_file)
        with contextlib.suppress(OSError):
            if all(file_sha256(f"{folder}/{name}") == blob.sha256 for name, blob in listing.files.items()):
                self._checked[listing_file] = signature(os.stat(folder))
                return True
        return False

    def unpack(self, listing_file: Blob, listing: FileList) -> None:
        """Hard links would not do: a new link moves a file's change time, which a fork server takes for an edit."""
        remove(folder := self.package(listing_file))
        self.blobs.lay_out(listing, folder, shutil.copy2)
        self._checked[listing_file] = signature(os.stat(folder))

    def clear(self, packages: Iterable[Blob]) -> None:
        """Removes the last job's links, so that evicting a file frees its space, and all packages but these."""
        remove(f"{self.path}/{WORK}")
        kept = {blob.sha256 for blob in packages}
        for folder in Path(self.path).glob(f"{_PACKAGES}/*"):
            if folder.name not in kept and _OUR_FILE_NAME.fullmatch(folder.name):
                remove(str(folder))

    def begin(self, inputs: FileList) -> None:
        self.blobs.lay_out(inputs, f"{self.path}/{INPUTS}", os.link)
        for name in (OUTPUTS, SCRATCH, CACHE, "home"):
            os.makedirs(f"{self.path}/{name}", exist_ok=True)

    def take_outputs(self) -> FileList:
        files, folders, root = {}, [], Path(self.path, OUTPUTS)
        for path in sorted(root.rglob("*")):
            if path.is_dir():
                folders.append(str(path.relative_to(root)))
            else:
                files[str(path.relative_to(root))] = blob = Blob(size=path.stat().st_size, sha256=file_sha256(path))
                self.blobs.add(str(path), blob.sha256)
        return FileList(files, tuple(folders))

    def keep_result(self, job: str, finished: Finished) -> None:
        write_sealed(self._result(job), job, json.dumps(dataclasses.asdict(finished)).encode())

    def result(self, job: str) -> Finished | None:
        """Returns the result of a job that finished earlier, if its outputs never reached the pipeline."""
        if not (kept := read_sealed(self._result(job), job)):
            return None
        finished = records.decode(Finished, json.loads(kept))
        return None if self.blobs.lacking(finished.outputs.files.values()) else finished

    def drop_result(self, job: str) -> None:
        remove(self._result(job))

    def _result(self, job: str) -> str:
        return f"{self.path}/results/{job}"

    def _usage(self) -> list[tuple[int, int, str]]:
        """Returns when each of our lasting files was last used, its size and its path."""
        files = []
        for name in _LASTING_FOLDERS:
            for folder, _, names in os.walk(f"{self.path}/{name}"):
                for each in names if name in (_PACKAGES, "home") else filter(_OUR_FILE_NAME.fullmatch, names):
                    with contextlib.suppress(FileNotFoundError):  # a running stage may just have renamed it
                        status = os.lstat(path := f"{folder}/{each}")
                        files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, path))
        return files

    def has_room(self, coming_bytes: int, running: FileList) -> bool:
        """Whether that many more bytes fit, beside what the job that has these inputs may yet write."""
        wanted = coming_bytes + comma.WRITTEN_PER_INPUT_BYTE * running.size + _SPARE_BYTES
        free = shutil.disk_usage(self.path).free if (spare := comma.spare_bytes(self.path)) is None else spare
        return wanted <= min(free, self._limit - sum(size for _, size, _ in self._usage()))

    def make_room(self, coming_bytes: int, needed: Collection[Blob], input_bytes: int = 0) -> None:
        """Evicts what was used least recently, until that many more bytes fit both the limit and the disk.

        Where openpilot records to the disk, there must also be room for what a step with such inputs may write.
        """
        kept = {path(blob.sha256) for blob in needed for path in (self.blobs.path, self.blobs.partial)}
        files = self._usage()
        over_limit = sum(size for _, size, _ in files) + coming_bytes - self._limit
        if (spare := comma.spare_bytes(self.path)) is None:
            over_disk = coming_bytes + _SPARE_BYTES - shutil.disk_usage(self.path).free
        else:
            over_disk = coming_bytes + comma.WRITTEN_PER_INPUT_BYTE * input_bytes - spare
        packages = f"{self.path}/{_PACKAGES}/"
        evictable = sorted(file for file in files if file[2] not in kept and not file[2].startswith(packages))
        most = sum(size for _, size, _ in evictable)
        if needed and over_limit > most:
            raise DeviceRefused(
                f"there is no room in {self._where}: a step needs {(self._limit + over_limit - most) / 2**30:.3g} GiB, "
                f"so raise the `max_gib` of the target's `ssh` from {self._limit / 2**30:.3g}"
            )
        if needed and over_disk > most:
            if spare is not None:
                raise comma.no_room(self._host, over_disk - most)
            raise self.no_room(f"at least {(over_disk - most >> 20) + 1} MiB")
        excess = max(over_limit, over_disk)
        for _, size, path in evictable:
            if excess <= 0:
                break
            remove(path)
            excess -= size
            with contextlib.suppress(OSError):
                os.removedirs(os.path.dirname(path))

    def no_room(self, amount: str = "some space") -> DeviceRefused:
        return DeviceRefused(f"there is no room in {self._where}: its disk is full, so free {amount} there")

    def unusable(self, error: OSError) -> DeviceRefused:
        advice = "give the target's `ssh` a `folder` that it can write to"
        return DeviceRefused(f"cannot use {self._where} ({error.strerror}): {advice}")


def _is_empty_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.getsize(path)
