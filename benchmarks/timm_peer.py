"""timm's networks in float16, with random weights: `export NAME OUT.onnx`, or `time ROUNDS NAME...` as CUDA graphs."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import timm.utils
import torch

from benchmarks.timing import medians
from benchmarks.torch_peer import captured

_IMAGE = (1, 12, 128, 256)


def _network(name: str) -> tuple[Any, Any]:
    """And an input for it."""
    torch.manual_seed(0)
    sized = {"img_size": _IMAGE[2:]} if name.startswith("vit") else {}
    network = timm.create_model(name, pretrained=False, in_chans=_IMAGE[1], **sized).eval()
    for parameter in network.parameters():  # many start as all zeros or ones, which the exporter would store once
        parameter.data += torch.randn_like(parameter) * (0.02 if parameter.squeeze().ndim == 1 else 0)
    return timm.utils.reparameterize_model(network).half(), torch.rand(_IMAGE).half()


def export(name: str, path: str) -> None:
    network, image = _network(name)
    torch.onnx.export(network.cuda(), (image.cuda(),), path, input_names=["img"], opset_version=17, dynamo=False)


def _step(name: str, layout: Any) -> Callable[[], None]:
    network, image = (each.to("cuda", memory_format=layout) for each in _network(name))
    with torch.no_grad():
        return captured(lambda: network(image))[0]


def compare(rounds: int, names: Sequence[str]) -> None:
    """Prints, as JSON, each network's median seconds in the faster of the two layouts."""
    torch.backends.cudnn.benchmark = True
    seconds = {}
    for name in names:
        steps = {str(layout): _step(name, layout) for layout in (torch.contiguous_format, torch.channels_last)}
        seconds[name] = min(medians(steps, rounds, time.perf_counter).values())
    print(json.dumps(seconds))


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(*sys.argv[2:])
    else:
        compare(int(sys.argv[2]), sys.argv[3:])
