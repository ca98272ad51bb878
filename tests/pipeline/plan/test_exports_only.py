"""With `exports_only`, only what a fork loads is compiled, and no check is lost by that."""

import json
import re

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.loading import load
from pipeline.project import Project
from pipeline.registry import load as registry
from pipeline.variables import Variables
from tests.support.clips import road
from tests.support.disks import small_disk
from tests.support.exporting import echo_entry
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import Kiln
from tests.support.small_onnx import write_graph

SMALL = {"model_size": "4x4", "cameras": ["64x48"], "exports": ["sunnypilot"], "exports_only": True}
SET = ("--set", "model_size=4x4", "--set", "cameras=[64x48]")


def write_supercombo(path, last="outputs = Identity(product)", slices=None, kind="float", **weights):
    """`last` makes the 12 outputs from `product`."""
    number, dtype = {"float": (1, "f4"), "float16": (10, "f2")}[kind]
    text = f"""g (uint8[1,12,2,2] img, uint8[1,12,2,2] big_img, {kind}[1,25,8] desire_pulse,
                  {kind}[1,2] traffic_convention, {kind}[1,24,4] features_buffer) => ({kind}[1,16] all) {{
        a = Cast<to = {number}>(img)  b = Cast<to = {number}>(big_img)
        fa = Flatten(a)  fb = Flatten(b)  fd = Flatten(desire_pulse)  ff = Flatten(features_buffer)
        sa = Mul(fa, scale)  sb = Mul(fb, scale)  joined = Concat<axis = 1>(sa, sb, fd, traffic_convention, ff)
        product = MatMul(joined, w)  {last}
        hidden = MatMul(joined, h)  all = Concat<axis = 1>(outputs, hidden) }}"""
    draw = np.random.default_rng(0).normal
    weights |= {"w": draw(0, 0.02, (394, 12)), "h": draw(0, 0.02, (394, 4)), "scale": 1 / 255}
    slices = {slices or "plan": slice(0, 12), "hidden_state": slice(12, 16)}
    return write_graph(path, text, {name: np.asarray(each, dtype) for name, each in weights.items()}, slices)


def steps_of(kiln, model, **settings):
    kiln.registry({"m": model}, **settings)
    with Project(registry.load(kiln.folder), Variables()) as project:
        return {step.name for step in project.plan.with_needs([project.plan.steps["release:m"]])}


def test_only_the_units_that_an_export_holds_are_compiled(kiln):
    steps = steps_of(kiln, echo_entry(kiln, "split", ["sunnypilot"], exports_only=True, fused=True))
    compiled = {name.removeprefix("compile:m:") for name in steps if name.startswith("compile")}
    assert compiled == {"export_sunnypilot", "warp_128x64", "warp_192x96"}
    assert not {name for name in steps if name.startswith("selftest") or name.endswith("validate:m:vision")}


def test_the_units_behind_an_export_that_is_no_pickle_are_still_validated(kiln):
    steps = steps_of(kiln, echo_entry(kiln, "split", ["thneed"], exports_only=True))
    assert {"validate:m:thneed_vision", "validate:m:thneed_policy"} <= steps


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"exports": []}, "has no `exports`"), ({"exports": ["thneed"], "footage": "road.png"}, "footage cannot be")],
)
def test_it_is_refused_where_nothing_would_be_built_or_checked(kiln, keys, cause):
    with pytest.raises(KilnError, match=cause):
        steps_of(kiln, {"onnx": {"synthetic": "split"}} | SMALL | keys)


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("exports_only"), shared_cache)
    write_supercombo(kiln.folder / "supercombo.onnx", slices="pose")
    write_supercombo(kiln.folder / "fast.onnx", "outputs = Add(product, speed)", "pose", speed=300 * np.eye(1, 12))
    models = {
        "m": {"onnx": {"supercombo": "supercombo.onnx"}, "catalog": {"generation": 12}} | SMALL,
        "speeding": {"onnx": {"supercombo": "fast.onnx"}, "on_demand": True} | SMALL,
        "kernels": {"onnx": {"supercombo": "supercombo.onnx"}, "on_demand": True, "limits": {"kernels": 1}} | SMALL,
    }
    kiln.registry(models).run()
    return kiln


@pytest.mark.slow
def test_such_a_release_serves_every_command_but_load(built):
    record = built.manifest("m")
    assert not record["units"] and "pose" in record["exports"]["sunnypilot"]["units"]["model"]["checks"]["passed"]
    assert not [name for name in record["files"] if not name.startswith(("sunnypilot/", "reference/"))]
    assert "2 selftests" in built.run("verify", built.release("m")).output
    assert "fresh" in built.run("status").output
    built.run("diff", built.release("m"), built.release("m"), "--check")
    report = built.run("report", "--json").output
    assert json.loads(report[report.index("{") :])["kernels"]["m"]["sunnypilot.model"]
    built.run("publish", "out", "m", "--format", "sunnypilot", "--allow", "device", "--base-url", "http://127.0.0.1/")
    with pytest.raises(KilnError, match=r"holds only exports \(sunnypilot\).*without `exports_only`"):
        load(built.release("m"))
    road().save(built.folder / "road.png")
    built.run("infer", "m", "road.png")
    assert json.loads((built.folder / "artifacts/cpu/infer/m/road.png.json").read_text())["outputs"]["pose"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "cause"), [("speeding", "translation has the norm"), ("kernels", "limit is 1")])
def test_the_export_gets_the_checks_of_the_units_that_it_replaces(built, model, cause):
    assert built.fail(f"release:{model}").failed == {f"validate:{model}:export_sunnypilot"}
    assert cause in built.receipt(f"validate:{model}:export_sunnypilot")["failure"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "finding"), [("_elu(self, alpha) * 1.1", "that diverges"), ("[][0]", "tinygrad cannot compile")]
)
def test_a_failed_export_still_names_its_node(kiln, tmp_path, fault, finding):
    faults = f"_elu = Tensor.elu\nTensor.elu = lambda self, alpha=1: {fault} if alpha == 0.5 else _elu(self, alpha)\n"
    write_supercombo(kiln.folder / "supercombo.onnx", "[middle] outputs = Elu<alpha = 0.5>(product)")
    target = {"tinygrad": str(vendor_tinygrad(tmp_path / "fork", faults))}
    kiln.registry({"m": {"onnx": {"supercombo": "supercombo.onnx"}} | SMALL}, targets={"cpu": target})
    output = " ".join(kiln.fail(MODELKILN_DIAGNOSE="1").output.split())
    assert f"{finding} is the Elu (alpha=0.5) named middle" in output
    assert not (kiln.build("m") / "supercombo_tinygrad.pkl").exists()


@pytest.mark.slow
def test_convert_refuses_controls_that_could_not_be_checked_and_names_a_full_disk(kiln):
    drowned = "up = Add(product, large)  outputs = Sub(up, large)"
    write_supercombo(kiln.folder / "supercombo.onnx", drowned, kind="float16", large=1000)
    words = ("convert", "supercombo.onnx", "--format", "sunnypilot", "--output-dir", "out", *SET)
    assert re.search("could not check plan.*, which steer or brake", kiln.fail(*words).output)
    assert not list((kiln.folder / "out").iterdir())
    with small_disk(kiln.folder / "out", "size=8k"):
        assert "error: out: the disk is full" in kiln.fail(*words, "--allow", "unchecked").output
    kiln.run(*words, "--allow", "unchecked")
    assert list((kiln.folder / "out").glob("*.manifest.json"))
