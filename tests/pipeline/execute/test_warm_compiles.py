"""Builds in which relinking is off, so that compiles share a warm process."""

import pytest

from pipeline.execute.batches import batches
from pipeline.execute.outcome import Outcome, State
from pipeline.plan.plan import Plan
from pipeline.plan.step import Step
from stages.protocol.capabilities import PROVIDERS, WITHOUT, ProbeToolchain
from stages.protocol.describe import DescribeToolchain
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.small_onnx import write_dense
from tests.support.ssh_device import Device, bare_python

NO_WINGS = {WITHOUT: ",".join(PROVIDERS)}
WIDTHS = {"a1": 24, "b1": 32, "a2": 24, "b2": 32}  # two architectures, in turns
SAYS_ITS_PROCESS = """
import os as _os
from tinygrad.device import Buffer as _Buffer
_allocate = _Buffer.allocate
_Buffer.allocate = lambda *args, **kwargs: print("process", _os.getpid()) or _allocate(*args, **kwargs)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_over_ssh", [False, True])
def test_an_architecture_compiles_in_one_process_and_a_pickle_is_validated_in_a_new_one(
    lone_kiln, tmp_path, is_over_ssh
):
    kiln, models = lone_kiln, {name: {"onnx": f"{name}.onnx"} for name in WIDTHS}
    for seed, (name, width) in enumerate(WIDTHS.items()):
        write_dense(kiln.folder / f"{name}.onnx", seed, width=width)
    target = {"tinygrad": str(vendor_tinygrad(tmp_path / "fork", SAYS_ITS_PROCESS)), "env": NO_WINGS}
    if is_over_ssh:
        device = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy"), has_sshd=False)
        device.registry(kiln, models, target)
    else:
        kiln.registry(models, target="car", targets={"car": {"extends": "cpu", **target}})
    assert "warm process" not in kiln.run("-n2", "compile", "validate:a2").output

    def process(kind, name):
        lines = kiln.log(f"{kind}:{name}:network", "car").read_text().splitlines()
        (pid,) = {line for line in lines if line.startswith("process")}
        return pid

    compiles = {name: process("compile", name) for name in WIDTHS}
    assert (compiles["a1"], compiles["b1"]) == (compiles["a2"], compiles["b2"])
    assert process("validate", "a2") not in compiles.values()


class RelatedByInitial(Step):
    has_affinity = True

    def affinity(self):
        return self.model[0]


REST = "refer:b1 try:b1 refer:a2 try:a2 refer:b2 try:b2"


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        (
            None,
            ["read:a1 read:b1 read:a2 read:b2", "make:a1 refer:a1 make:a2", "make:b1 make:b2", f"try:a1 {REST}"],
        ),
        ("read:a1", ["read:a1 read:b1 read:a2 read:b2", "make:a2", "make:b1 make:b2", REST]),
    ],
)
def test_the_steps_of_an_affinity_run_together_and_none_after_a_failed_dependency(failing, expected):
    steps, needs, here, there = {}, {}, DescribeToolchain(()), ProbeToolchain(None)
    for model in WIDTHS:
        read, make, refer, check = (f"{kind}:{model}" for kind in ("read", "make", "refer", "try"))
        made = Step(read, here), RelatedByInitial(make, there), Step(refer, here), Step(check, there)
        steps |= {step.name: step for step in made}
        needs |= {read: [], make: [read], refer: [read], check: [make, refer]}
    outcomes, found = dict.fromkeys(steps, Outcome(State.SKIPPED)), []
    for batch in batches(Plan(steps, needs, frozenset()), steps, outcomes):
        outcomes |= {name: Outcome(State.FAILED if name == failing else State.BUILT) for name in batch}
        found.append(" ".join(batch))
    assert found == expected
