"""Exports small networks with both of PyTorch's exporters, as cases for `tests.sweep`. It needs torch and onnxscript.

python -P tests/support/torch_exports.py FOLDER
"""

import pickle
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    def __init__(self, shape, forward, *layers):
        super().__init__()
        self.shape, self.function, self.layers = shape, forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def chain(shape, *layers):
    return Network(shape, lambda x, layer: layer(x), nn.Sequential(*layers))


def mobile_block(x, widen, depthwise, squeeze, head):
    x = functional.hardswish(depthwise(functional.relu6(widen(x))))
    return head(x * functional.hardsigmoid(squeeze(x.mean((2, 3), keepdim=True)))).mean((2, 3))


def transformer(x, patches, layer, norm):
    tokens = patches(x).flatten(2).transpose(1, 2)
    return norm(layer(torch.cat([tokens[:, :1] * 0.5, tokens], 1))[:, 1:].mean(1))


def shared_keys(x, project, norm):
    query, key, value = project(norm(x)).view(1, 5, 6, 4).transpose(1, 2).split([4, 1, 1], 1)
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def warp(x, flow):
    theta = torch.eye(2, 3, dtype=x.dtype)[None] + 0.1 * x[:, 0, :2, :3]
    grid = functional.affine_grid(theta, x.shape, align_corners=False) + 0.2 * flow(x).permute(0, 2, 3, 1)
    return functional.grid_sample(x, grid, align_corners=False)


def pyramid(x, down, up, mix):
    small = functional.silu(down(x))
    large = functional.interpolate(small, scale_factor=2, mode="bilinear") + up(small)
    return functional.pixel_shuffle(mix(torch.cat([large, functional.max_pool2d(x, 3, 1, 1)], 1)), 2)


def windows(x, norm, dense):
    tokens = torch.roll(x, (1, 1), (1, 2)).view(1, 2, 2, 2, 2, 8).transpose(2, 3).reshape(4, 4, 8)
    scores = torch.einsum("bic,bjc->bij", functional.normalize(dense(tokens), dim=-1), norm(tokens))
    return (scores.softmax(-1) @ tokens).cumsum(1)


def networks():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    image, conv = (1, 3, 8, 8), nn.Conv2d
    return {
        "mobile": Network(
            image, mobile_block, conv(3, 10, 1), conv(10, 10, 3, 2, 1, groups=10), conv(10, 10, 1), conv(10, 6, 1)
        ),
        "transformer": Network(image, transformer, conv(3, 16, 4, 4), encoder, nn.LayerNorm(16)),
        "shared_keys": Network((1, 5, 16), shared_keys, nn.Linear(16, 24), nn.LayerNorm(16)),
        "warp": Network(image, warp, conv(3, 2, 3, padding=1)),
        "pyramid": Network(image, pyramid, conv(3, 6, 3, 2, 1), nn.ConvTranspose2d(6, 6, 4, 2, 1), conv(9, 8, 1)),
        "windows": Network((1, 4, 4, 8), windows, nn.LayerNorm(8), nn.Linear(8, 8)),
        "lstm": Network((1, 4, 8), lambda x, layer: layer(x)[0], nn.LSTM(8, 6, batch_first=True, bidirectional=True)),
        "gru": Network((4, 1, 8), lambda x, layer: layer(x)[1], nn.GRU(8, 6, 2)),
        "temporal": chain(
            (1, 6, 12), nn.Conv1d(6, 8, 3, dilation=2), nn.GroupNorm(2, 8), nn.Mish(), nn.ConvTranspose1d(8, 3, 4, 2)
        ),
        "video": chain((1, 3, 4, 6, 6), nn.Conv3d(3, 4, 3, padding=1), nn.PReLU(4), nn.AvgPool3d(2), nn.Flatten()),
        "style": chain(image, conv(3, 4, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(4), nn.ELU()),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)  # its fused layers cannot be exported
    for name, network in networks().items():
        x = torch.randn(network.shape)
        case = {"x": x.numpy()}, {"y": network.eval()(x).detach().numpy()}
        for exporter in ("torchscript", "dynamo"):
            (folder := Path(sys.argv[1], f"{name}_{exporter}")).mkdir(parents=True)
            (folder / "case.pkl").write_bytes(pickle.dumps(case))
            settings = {"input_names": ["x"], "output_names": ["y"], "opset_version": 20, "external_data": False}
            torch.onnx.export(network, (x,), folder / "model.onnx", dynamo=exporter == "dynamo", **settings)
