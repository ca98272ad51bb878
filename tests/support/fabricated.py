"""Releases that were never compiled, and publishing without a project, for the tests that need many publishes.

Each is a stored release with another file in its export. That file says in words what it was built from, so a test
can tell what a car has downloaded without asking modelkiln.
"""

import array
import base64
import contextlib
import functools
import hashlib
import json
from dataclasses import asdict, dataclass, field

from msgspec import structs

from modelkiln_runtime.format import manifest as manifests
from pipeline.registry.schema import Listing
from pipeline.releases.publish.destinations.opening import open_destination
from pipeline.releases.publish.formats import CATALOG_FORMATS
from pipeline.releases.publish.laying_out import begin, lay_out
from pipeline.releases.publish.published import Published, own_folder_of
from pipeline.releases.publish.sending import roll_back, send
from stages.forks.publication import ListedRelease
from tests.support.kiln import ROOT

_STORED = ROOT / "tests/format_1_published/releases/v26"
FORMAT_OF = {"v25": "starpilot", "v26": "starpilot", "oob": "sunnypilot", "sptg": "sunnypilot", "own": "modelkiln"}


def sha256(content):
    return hashlib.sha256(content if isinstance(content, bytes) else str(content).encode()).hexdigest()


def commit_of(tinygrad):
    return sha256(("commit", tinygrad))[:40]


@dataclass(frozen=True)
class Made:
    model: str
    kind: str  # a key of FORMAT_OF
    tinygrad: int = 0
    weights: int = 0
    egpu: bool = False
    size: int = 300
    chunks: int = 0
    moved: float = 0  # how far its outputs are from the stored ones
    in_git: bool = True
    cameras: tuple = ((64, 48),)
    listing: dict = field(default_factory=dict)

    @property
    def content(self):
        facts = {key: value for key, value in asdict(self).items() if key not in ("listing", "cameras", "in_git")}
        return (b"SPTGPLN1" * (self.kind == "sptg") + json.dumps(facts).encode()).ljust(self.size)

    @classmethod
    def read(cls, content):
        return cls(**json.loads(content.removeprefix(b"SPTGPLN1")))

    def write(self, folder):
        export = "sunnypilot" if FORMAT_OF[self.kind] == "sunnypilot" else "starpilot"
        name = f"driving_{self.model}" if export == "sunnypilot" else f"{self.model}_driving"
        record, measured = (json.loads(_stored(name)) for name in ("manifest.json", "measurements.json"))
        (folder / export).mkdir(parents=True, exist_ok=True)
        file = f"{export}/{name}_tinygrad.pkl"
        record["files"] = {file: self._write_file(folder, file)}

        entry, units = record["exports"]["starpilot"], measured["exports"]["starpilot"]
        units["model"]["allowed"] = {"supercombo": measured["units"]["supercombo"]["allowed"]["outputs"]}
        entry["files"] = {file: {"v25": "plain", "v26": "arena", "own": "arena"}.get(self.kind, self.kind)}
        entry["options"] = {"catalog": "v26"} if self.kind == "v26" else {}
        warp = record["units"].pop("warp_64x48")
        for size in self.cameras:
            signature = asdict(manifests.warp_signature("driving_warp", size, tuple(record["model_size"])))
            record["units"][manifests.warp_unit(size)] = warp | {"signature": signature}
        for unit in (*entry["units"].values(), *record["units"].values()):
            unit.update(file=file, selftest=sha256((unit["selftest"], self.moved)))
        for excerpt in (each for unit in units.values() for each in unit["outputs"].values() if self.moved):
            if excerpt["typecode"] == "f":
                values = array.array(
                    "f", (value + self.moved for value in array.array("f", base64.b64decode(excerpt["data"])))
                )
                excerpt["data"] = base64.b64encode(values.tobytes()).decode()
        record["exports"], measured["exports"] = {export: entry}, {export: units}
        record["sources"]["supercombo"] = {"model.onnx": {"size": 1, "sha256": sha256(self.weights)}}
        device, dev = ("AMD", "USB+AMD:LLVM") if self.egpu else ("QCOM", "QCOM")
        record["toolchain"] |= {"tinygrad": sha256(self.tinygrad), "device": device, "env": {"DEV": dev}}
        record |= {"model": self.model, "target": "egpu" if self.egpu else "car", "cameras": self.cameras}
        record["tinygrad_commit"] = commit_of(self.tinygrad) if self.in_git else None
        (folder / "manifest.json").write_text(text := json.dumps(record))
        (folder / "measurements.json").write_text(json.dumps(measured))
        listing = structs.asdict(Listing(**{"generation": 12} | self.listing))
        return ListedRelease(manifests.parse(text.encode(), str(folder)), folder, listing)

    def _write_file(self, folder, file):
        def blob(name, content):
            (folder / name).write_bytes(content)
            return {"size": len(content), "sha256": sha256(content)}

        if not (count := self.chunks):
            return blob(file, self.content)
        content, step = self.content, -(-self.size // count)
        names = [f"{file}.chunk{number + 1:02}of{count:02}" for number in range(count)]
        parts = {name: blob(name, content[number * step :][:step]) for number, name in enumerate(names)}
        index = {f"{file}.chunkmanifest": blob(f"{file}.chunkmanifest", str(count).encode())}
        return {"size": len(content), "sha256": sha256(content), "parts": parts, "index": index}


@functools.cache
def _stored(name):
    return (_STORED / name).read_text()


class Publisher:
    """Does what `modelkiln publish` does once it has chosen its releases."""

    def __init__(self, place, scratch, form, base_url=None):
        self.place, self.scratch, self.form, self.base_url = str(place), scratch, form, base_url
        self._releases = {}

    def release(self, made):
        if (key := repr(made)) not in self._releases:
            self._releases[key] = made.write(self.scratch / sha256(key)[:16])
        return self._releases[key]

    @contextlib.contextmanager
    def _published(self, flags):
        destination = open_destination(self.place, own_folder_of(self.form), str(self.scratch / "memory"))
        with contextlib.closing(destination):
            yield Published(CATALOG_FORMATS[self.form](**flags), destination)

    def publish(self, *made, remove=(), allow=(), **flags):
        """Returns the notes, as one text."""
        with self._published(flags) as published:
            publication = begin(published, self.base_url)
            publication.releases += map(self.release, made)
            lay_out(published, publication, remove, allow)
            send(published, publication, dry_run=False)
        return "\n".join(publication.notes)

    def roll_back(self):
        with self._published({}) as published:
            roll_back(published, begin(published, None), dry_run=False)
