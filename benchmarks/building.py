"""Runs single steps of a project from this process, so that a benchmark can hand them other parameters."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.bench import Bench
from pipeline.display.lines import Lines
from pipeline.execute.build import Build, BuildOptions
from pipeline.execute.executors import Executors
from pipeline.matrix.processes import isolated
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.variables import Variables
from stages.protocol.machine import cores


@contextlib.contextmanager
def building(bench: Bench, folder: Path, target: str) -> Iterator[tuple[Project, Build]]:
    environment = isolated({**os.environ, "MODELKILN_CACHE": str(bench.folder / "cache")})
    with patch.dict(os.environ, environment, clear=True), Project(load(folder), Variables(target=target)) as project:
        observer = Lines(project.paths, io.StringIO())
        with contextlib.closing(Executors(project, cores(), observer.warn)) as executors:
            yield project, Build(project, observer, BuildOptions(cores(), keep_going=True), executors)
