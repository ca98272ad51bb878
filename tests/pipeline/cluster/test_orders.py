"""A worker's side of an order, with a folder as the remote cache."""

import contextlib

import pytest

from pipeline.cache.remote import RemoteCache
from pipeline.cache.settings import Settings
from pipeline.cluster.messages import Order
from pipeline.cluster.orders import OrderRunner
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.target.fork_servers import Cancelled
from pipeline.variables import Variables
from stages.protocol.messages import pack
from stages.protocol.params import relocated
from tests.support.sharing import machine


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_worker_that_is_stopped_before_it_has_listed_the_outputs_keeps_none(tmp_path, monkeypatch, is_stopped):
    kiln, settings = machine(tmp_path), Settings(str(tmp_path / "remote"), True, None, 120)
    kiln.run("prepare", "probe")
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    with (
        Project(load(kiln.folder), Variables()) as project,
        contextlib.closing(OrderRunner([project], settings, 1, print)) as runner,
    ):
        step = project.plan.steps["compile:m:network"]
        key, names = project.key(step), {name: name for name in step.inputs | step.outputs}
        RemoteCache(settings, print).upload(step.inputs, key.inputs)

        def digests_of(paths, *counts, of=project.digests.of):
            if is_stopped and paths.keys() == step.outputs.keys():
                runner.close()
            return of(paths, *counts)

        monkeypatch.setattr(project.digests, "of", digests_of)
        order = Order("id", step.name, key, pack(relocated(step.params, names)), 120)
        with pytest.raises(Cancelled) if is_stopped else contextlib.nullcontext():
            assert runner.serve(order, "worker", print, lambda: True).done
        entries = [*kiln.cache.rglob(f"steps/{key.digest}"), *(tmp_path / "remote").rglob(f"steps/{key.digest}")]
        assert len(entries) == (0 if is_stopped else 2)
