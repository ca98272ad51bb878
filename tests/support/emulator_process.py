"""Runs kernels on the stand-in for DEV's device, and prints their errors, sound and with a fault planted in them."""

import dataclasses
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.engine.realize import run_linear
from tinygrad.uop import Ops

from stages.emulate.opening import open_fake_devices

open_fake_devices(Path(sys.argv[1]), [os.environ["DEV"].partition(":")[0]])
random = np.random.default_rng(0)


def without_barriers(program):
    sink, linear, *rest = program.src
    uops = tuple(uop for uop in linear.src if uop.op is not Ops.BARRIER)
    # The emulator then finishes the first thread, which sums the others' results, before it starts them.
    return program.replace(src=(sink, linear.replace(src=uops), *rest))


def with_a_group_too_few(program):
    first, *others = program.arg.global_size
    return program.replace(arg=dataclasses.replace(program.arg, global_size=(first - 1, *others)))


def product(rows, depth, columns, fault):
    left, right = (random.normal(size=shape).astype(np.float16) for shape in ((rows, depth), (depth, columns)))
    weights = Tensor(right).realize()
    jit = TinyJit(lambda x: (x @ weights).float().realize(), prune=True)
    for _ in range(2):
        jit(Tensor(np.zeros_like(left)).realize())
    calls = [call for call in jit.captured.linear.toposort(enter_calls=True) if call.op is Ops.CALL]
    calls = [call for call in calls if call.src[0].op is Ops.PROGRAM]
    uops = [uop for call in calls for uop in call.src[0].src[1].src]
    found = {"uses": [uop.op.name for uop in uops if uop.op in (Ops.WMMA, Ops.BARRIER)]}
    found["uses"] += ["texture" for uop in uops if uop.op is Ops.PARAM and len(uop.shape) == 3]
    found["threads"] = max(math.prod(call.src[0].arg.local_size) for call in calls)
    given = Tensor(left).realize()
    for name, change in (("faulty", fault), ("sound", lambda program: program)):
        changed = tuple(call.replace(src=(change(call.src[0]), *call.src[1:])) for call in calls)
        run_linear(jit.captured.linear.replace(src=changed), input_uops=(given.uop.base,), jit=True)
        found[name] = float(np.abs(jit.captured.ret.numpy() - left.astype(np.float32) @ right).max())
    return found


print(json.dumps([product(128, 32, 64, with_a_group_too_few), product(1, 256, 4, without_barriers)]))
