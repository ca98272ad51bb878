"""Takes graphs through the stages of a build in one process, which costs a twentieth of building each.

It has the real `metadata`, `prepare`, `reference`, compiler and parity check. Its arguments are a pickled target,
and then folders with a model.onnx and a case.pkl: some inputs, and their right outputs.
It prints a verdict on each, as JSON.
"""

import gc
import json
import pickle
import sys
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.unit import Unit
from pipeline.plan.optimizing import Optimizing
from stages import capabilities
from stages.compile.compiler import Compiler, Recipe
from stages.compile.runner import PreparedNetwork
from stages.metadata import component
from stages.prepare import stage
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.compile import NetworkFiles, Prepare
from stages.protocol.messages import Context
from stages.protocol.metadata import ReadComponent
from stages.protocol.params import File, Record
from stages.protocol.validate import OwnTolerance
from stages.reference import making
from stages.reference.network import Reference
from stages.validate import parity


def opened(target, scratch):
    """Opens the target's device, or its emulator."""
    if not target.cross:
        return Toolchain("", "CPU", "CPU", "", "", {}, {})
    capabilities.repair_kernels(None)
    capabilities.emulator().open_fake_devices(scratch, [target.device])
    return Toolchain("", target.device, target.device, "", "", target.env, {}, cross=True)


def compiled(network, optimized, tools):
    model = PreparedNetwork.read(network)
    context = Context(asdict(tools), network.parts.path, network.parts.path)
    unused = [Capability.KERNEL_CACHE, Capability.CUDA_KERNELS, *([] if optimized else [Capability.KERNEL_OPTIONS])]
    compiler = Compiler(context, Capabilities(dict.fromkeys(unused, "unused")))
    networks, folder = {"network": model}, str(network.parts.path)
    recipe = Recipe(model.signature, lambda runners: lambda **inputs: runners["network"](inputs), networks, folder)
    return Unit(compiler.compile(recipe, "plain"), model.signature, tools)


def expected_of(folder, interface, signature, inputs):
    """Where the reference asks for `input_ranges`, it is given those of the case's own inputs."""
    reference = Reference(folder)
    try:
        return making.for_network(reference, interface, signature, plain=True)
    except KilnError as error:
        if "narrow" not in str(error):
            raise
    finite = {name: np.extract(np.isfinite(each), each) for name, each in inputs.items()}
    ranges = {name: (float(each.min()), float(each.max())) for name, each in finite.items()}
    return making.for_network(reference, interface, signature, True, ranges)


def is_right(ours, right, rounds):
    if ours.shape != right.shape:
        return False
    if right.dtype.kind in "biu":
        return np.array_equal(ours, right)
    share = 2e-2 if rounds or right.dtype.itemsize < 4 else 1e-3
    right = right.astype(np.float64)
    return np.allclose(
        ours, right, share, 1e-6 + share / 10 * np.abs(right[np.isfinite(right)]).max(initial=0), equal_nan=True
    )


def with_ties_as_in(results, right, folder, inputs):
    """DynamicQuantizeLinear's scale is itself rounded, so a value halfway between two steps may take either."""
    first, *others = onnx.load(folder / "model.onnx").graph.node
    if first.op_type != "DynamicQuantizeLinear" or others:
        return right
    levels, scale, zero = first.output
    exact = inputs[first.input[0]].astype(np.float64) / right[scale] + right[zero]
    is_tie = np.abs(np.abs(results[levels] - exact) - 0.5) < 2.0**-15  # two of float32's steps, near 255
    return right | {levels: np.where(is_tie, results[levels], right[levels])}


def verdict(folder, optimizing, tools):
    source, at = File(folder), "metadata"
    interface, signature = Record(folder / "interface", Interface), Record(folder / "signature", Signature)
    prepared = File(folder / "prepared") if optimizing.rewriting.changes_weights else None
    network = NetworkFiles(prepared or source, File(folder / "parts"), signature)
    normalized = File(folder / "normalized")
    try:
        outputs = File(folder / "metadata"), interface, signature, normalized
        component.run(ReadComponent("network", source, (), {}, *outputs), None)
        at = "reference"
        inputs, right = pickle.loads((folder / "case.pkl").read_bytes())
        expectations = expected_of(folder, interface.read(), signature.read(), inputs)
        at = "compile"
        stage.run(Prepare(source, normalized, signature, optimizing.rewriting, prepared, network.parts), None)
        run = compiled(network, optimizing.is_on, tools).run
        at = "validate"
        parity.check(run, {}, expectations, tolerance := parity.ParityTolerance.of(tools, OwnTolerance(), {}))
        given = {name: np.asarray(inputs[name], spec.dtype) for name, spec in signature.read().arguments.items()}
        if any(inputs[name].dtype == np.float64 and (inputs[name] != each).any() for name, each in given.items()):
            right = Reference(folder)(given)  # a network takes float32, so the case's outputs are for other inputs
        rounds = tolerance.half_range
        results = run(given)
        right = with_ties_as_in(results, right, folder, given)
        wrong = [name for name, ours in results.items() if not is_right(ours, right[name], rounds)]
    except KilnError as error:
        return f"refused at {at}: {error}"
    except Exception as error:
        return f"exception at {at}: {error!r}, in {traceback.extract_tb(error.__traceback__)[-1]}"
    return f"wrong: {', '.join(wrong)}" if wrong else "right"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # as in a stage's process
    target, folders = pickle.loads(bytes.fromhex(sys.argv[1])), list(map(Path, sys.argv[2:]))
    optimizing, tools = Optimizing.of(target, folders[0], 0), opened(target, folders[0])
    for folder in folders:
        print(json.dumps([folder.name, verdict(folder, optimizing, tools)]), flush=True)
