"""What the tests of relinking share, on the CPU and on a GPU."""

import shutil

from tests.support.exporting import shrunk_entry
from tests.support.kiln import Kiln


def how(kiln, model, unit="network", target="cpu"):
    """The line of a compile's log that says what it reused."""
    log = kiln.log(f"compile:{model}:{unit}", target)
    return next(line for line in log.read_text().splitlines() if line.startswith(("relinked", "lowered")))


def is_relinked(*which, **where):
    return how(*which, **where).startswith("relinked")


def artifact(kiln, model, unit="network", target="cpu"):
    return (kiln.build(model, target) / f"{unit}_tinygrad.pkl").read_bytes()


def checkout(kiln, folder, *kept):
    """The same registry and models in another folder. Of the first one's cache, it gets only these folders."""
    other = Kiln(folder / "elsewhere", folder / "other-cache").probed()
    shutil.copytree(kiln.folder, other.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("artifacts"))
    for name in kept:
        shutil.copytree(kiln.cache / name, other.cache / name, dirs_exist_ok=True)
    return other


def check_a_fused_model(kiln, folder, *variables, target, units=("vision", "policy", "step"), size="small"):
    """Every unit of a second model is relinked, passes validation, and has the bytes that a cold build gives it."""
    models = {f"m{seed}": shrunk_entry(kiln, "split", seed, fused=True) for seed in (1, 2)}
    if size == "full":
        models = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed, "size": size}} for seed in (1, 2)}
    kiln.registry(models)
    cold = checkout(kiln, folder)
    variables = (f"target={target}", *variables)
    kiln.run(*variables, *(f"compile:m1:{unit}" for unit in units))
    kiln.run(*variables, *(f"validate:m2:{unit}" for unit in units))
    cold.run(*variables, *(f"compile:m2:{unit}" for unit in units))
    for unit in units:
        assert is_relinked(kiln, "m2", unit, target) and not is_relinked(cold, "m2", unit, target)
        assert artifact(kiln, "m2", unit, target) == artifact(cold, "m2", unit, target), unit
        assert artifact(kiln, "m2", unit, target) != artifact(kiln, "m1", unit, target)
