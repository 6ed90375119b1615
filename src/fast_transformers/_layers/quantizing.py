"""Turning a model's Linears and Embeddings into quantised ones, in place."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._support.torch_internals.tensors import is_strided
from ..backends import int8
from .quantized import Quantized, QuantizedEmbedding, QuantizedLinear

_SMALLEST_TABLE = 1024  # Rows. Smaller ones, such as positions, would cost precision for nothing.
_CONV1D = "transformers.pytorch_utils", "Conv1D"


@dataclass
class Report:
    done: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    bytes_before: int = 0
    bytes_after: int = 0


def quantize_layers(model: nn.Module) -> Report:
    """A layer stays the same object, so its hooks and all references to it stay too."""
    report = Report()
    users: dict[Any, list[Any]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, Quantized):
            report.left[type(module).__name__, "it is quantised already"] += 1
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            if x.dim() > 1:
                # By address, since loading with `assign` ties weights that are two objects.
                place = x.untyped_storage().data_ptr(), x.data_ptr() if is_strided(x) else 0
                users[place if is_strided(x) else id(x)].append(
                    module if name == "weight" else _Raw(module)
                )
    for group in users.values():
        reasons = [_obstacle(x, is_tied=len(group) > 1) for x in group]
        if (
            not any(reasons)
            and len({(x.weight.shape, x.weight.stride(), _is_conv1d(x)) for x in group}) == 1
        ):
            _convert(group, report)
            continue
        for module, reason in zip(group, reasons, strict=True):
            name = type(getattr(module, "owner", module)).__name__
            report.left[name, reason or "it shares its weight with a layer that is left"] += 1
    return report


class _Raw(nn.Module):
    """Stands for a module that holds a matrix under another name than `weight`."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        vars(self)["owner"] = owner


def _is_conv1d(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == _CONV1D


def _matrix(module: Any) -> Tensor:
    return module.weight.t() if _is_conv1d(module) else module.weight  # type: ignore[no-any-return]


def _obstacle(module: Any, is_tied: bool) -> str | None:
    if type(module) not in (nn.Linear, nn.Embedding) and not _is_conv1d(module):
        return "it is not exactly a Linear or an Embedding"
    if "forward" in vars(module) or getattr(module, "max_norm", None) is not None:
        return "its forward is patched, or changes its weight"
    weight = _matrix(module)
    if not is_strided(weight) or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return "its weight is not an ordinary one in float32 or half precision on the CPU"
    if weight.shape[1] > int8.DEEPEST:
        return f"it has more than {int8.DEEPEST:,} inputs"
    is_short = type(module) is nn.Embedding and not is_tied and len(weight) < _SMALLEST_TABLE
    if is_short or math.prod(int8.packed_shape(*weight.shape)) >= weight.nbytes:
        return "it is too small to gain"
    low, high = weight.detach().aminmax()
    return None if low > -1e30 and high < 1e30 else "its weight is not finite"


def _convert(group: list[Any], report: Report) -> None:
    weight = _matrix(group[0])
    with torch.inference_mode(False), torch.no_grad():
        packed = int8.pack(weight)
    report.bytes_before += weight.nbytes
    report.bytes_after += packed.nbytes
    for module in group:
        report.done[type(module).__name__] += 1
        kind, transposed = (
            QuantizedEmbedding if type(module) is nn.Embedding else QuantizedLinear,
            _is_conv1d(module),
        )
        del module._parameters["weight"]
        module.__class__ = kind
        if kind is QuantizedLinear:
            module.out_features, module.in_features = weight.shape
        if transposed:
            module.transposed = True
        module._hold(packed, weight.dtype)
