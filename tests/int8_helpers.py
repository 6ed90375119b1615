"""What the tests of quantised models share."""

from torch import nn

from fast_transformers import quantize
from fast_transformers._layers.quantized import Quantized


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64), nn.Linear(64, 2)).eval()


def in_int8(model):
    assert quantize(model).bytes_saved > 0
    return model


def int8_layers(model):
    return [name for name, x in model.named_modules() if isinstance(x, Quantized)]
