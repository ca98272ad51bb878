"""timm's networks, with random weights: `export NAME OUT.onnx`, or `time ROUNDS NAME...` as CUDA graphs."""

import copy
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import timm.utils
import torch

from benchmarks.timing import medians
from benchmarks.timm_networks import NETWORKS
from benchmarks.torch_peer import captured

_CHANNELS = 12


def _network(name: str) -> tuple[Any, Any]:
    """And an input for it, both on the GPU."""
    torch.manual_seed(0)
    wanted = NETWORKS[name]
    sized = {"img_size": wanted.size} if wanted.architecture.startswith(("vit", "deit", "mixer")) else {}
    with torch.device("cuda"):
        network = timm.create_model(wanted.architecture, in_chans=_CHANNELS, **sized, **wanted.options).eval()
        image = torch.rand(1, _CHANNELS, *wanted.size)
    for parameter in network.parameters():  # many start as all zeros or ones, which the exporter would store once
        is_plain = parameter.squeeze().ndim == 1 or not parameter.any()
        parameter.data += torch.randn_like(parameter) * (0.02 if is_plain else 0)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data *= wanted.gain
    dtype = getattr(torch, wanted.dtype)
    return timm.utils.reparameterize_model(network).to("cuda", dtype), image.to(dtype)


def export(name: str, path: str) -> None:
    network, image = _network(name)
    torch.onnx.export(network, (image,), path, input_names=["img"], opset_version=17, dynamo=False)


def _step(network: Any, image: Any, layout: Any) -> Callable[[], None]:
    network, image = (each.to(memory_format=layout) for each in (copy.deepcopy(network), image))
    with torch.no_grad():
        return captured(lambda: network(image))[0]


def compare(rounds: int, names: Sequence[str]) -> None:
    """Prints, as JSON, each network's median seconds in the faster of the two layouts."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    seconds = {}
    for name in names:
        made = _network(name)
        steps = {str(layout): _step(*made, layout) for layout in (torch.contiguous_format, torch.channels_last)}
        seconds[name] = min(medians(steps, rounds, time.perf_counter).values())
    print(json.dumps(seconds))


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(*sys.argv[2:])
    else:
        compare(int(sys.argv[2]), sys.argv[3:])
