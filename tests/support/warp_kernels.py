"""`DEVICE COUNT`: holds that many tilings of each product against tinygrad's kernel, on a `gpu` or its `emulator`."""

import random
import sys
from pathlib import Path

import numpy as np
from tinygrad import Tensor

from stages.accelerate.kernels.choices import from_text, to_text
from stages.accelerate.kernels.cuda.warp_products import Product, tilings
from stages.accelerate.kernels.hook import choosing, with_options
from stages.accelerate.kernels.loop_nest import simplified
from stages.emulate.opening import open_fake_devices


def convolved(image, filters, **options):
    return image.permute(0, 3, 1, 2).conv2d(filters.permute(0, 3, 1, 2), **options).permute(0, 2, 3, 1)


# Each is a function, and its arguments' shapes. Hardly any tile divides these sizes.
PRODUCTS = {
    "layer": (lambda a, b, c: (a @ b.T + c).relu(), [(37, 200), (44, 200), (44,)]),
    "heads": (lambda a, b: ((a * 2) @ b).permute(1, 0, 2), [(3, 19, 33), (3, 33, 10)]),
    "padded window": (lambda a, b: convolved(a, b, padding=(1, 0, 2, 1), stride=2), [(1, 9, 7, 24), (20, 3, 3, 24)]),
    "two images": (lambda a, b: convolved(a, b, dilation=2), [(2, 7, 8, 6), (14, 2, 3, 6)]),
    "padded result": (lambda a, b: (a @ b.T).pad((2, 1, 1, 1)), [(17, 48), (9, 48)]),
    "shortest sum": (lambda a, b: a.T @ b, [(8, 3), (8, 70)]),
}


def check(name, count):
    """The values are small integers, so every order of summing gives the same result."""
    (function, shapes), values, chance = PRODUCTS[name], np.random.default_rng(0), random.Random(name)
    arguments = [Tensor(values.integers(-3, 4, shape).astype("float16")).realize() for shape in shapes]
    expected, used = function(*arguments).contiguous().numpy(), []

    def choose(tree, renderer):
        default, *others = tilings(Product.of(simplified(tree)))
        used.append(chance.choice(others) if used else default)
        return with_options(tree, from_text(to_text(used[-1])))

    for _ in range(count):
        with choosing(choose):
            found = function(*arguments).contiguous().numpy()
        np.testing.assert_array_equal(found, expected, err_msg=f"{name}, {used[-1]}")
    assert len(used) == count and expected.any()


if __name__ == "__main__":
    if sys.argv[1] == "emulator":
        open_fake_devices(Path.cwd(), ["CUDA"])
    for name in PRODUCTS:
        check(name, int(sys.argv[2]))
