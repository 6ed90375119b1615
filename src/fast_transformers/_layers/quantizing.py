"""Turning a model's Linears and Embeddings into quantised ones, in place."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._support.resident import is_borrowed
from .._support.torch_internals.tensors import is_strided
from ..backends import int8
from .quantized import Quantized, gains, hold, is_scaled, quantized_class
from .quantized_weight import Int8Weight

_SMALLEST_TABLE = 1024  # Rows. Smaller ones, such as positions, would cost precision for nothing.
_ADAPTED = "base_layer", "original_module"  # Where PEFT's layers keep the one that they wrap.


@dataclass
class Report:
    done: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    bytes_before: int = 0
    bytes_after: int = 0
    #: The (address, size) of the floats that were read from a mapped file.
    mapped: list[tuple[int, int]] = field(default_factory=list)
    #: The float weights, for as long as anybody keeps them.
    floats: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


def quantize_layers(model: nn.Module, exclude: Iterable[str] = ()) -> Report:
    """A layer stays the same object, so its hooks and all references to it stay too."""
    report = Report()
    kept = dict(_loaded_in_floats(model))
    excluded = dict.fromkeys(named_modules(model, exclude), "it is excluded")
    for layer in filter(quantized_class, kept):
        layer.register_load_state_dict_pre_hook(_floats_for_bytes)
    kept |= excluded
    for layer in quantized_layers(model):
        report.left[type(layer).__name__, "it is quantised already"] += 1
    for group in _by_weight(model):
        reasons = [kept.get(x) or _obstacle(x, name, is_tied=len(group) > 1) for x, name in group]
        layers: list[Any] = [x for x, _ in group]
        if not any(reasons) and len({(x.shape, x.stride()) for x in map(_matrix, layers)}) == 1:
            _convert(layers, report)
            continue
        for layer, reason in zip(layers, reasons, strict=True):
            reason = reason or "it shares its weight with a layer that is left"
            report.left[type(layer).__name__, reason] += 1
    if any(x.weight.is_meta for x in quantized_layers(model)):
        model.register_load_state_dict_pre_hook(_follow_the_floats)
    return report


def quantized_layers(model: nn.Module) -> list[Quantized]:
    """A float layer that has been tied to an int8 weight becomes one of them."""
    for layer in model.modules():
        weight, kind = layer._parameters.get("weight"), quantized_class(layer)
        if kind and isinstance(weight, Int8Weight) and weight.transposed == kind.transposed:
            hold(layer, weight)
    return [x for x in model.modules() if isinstance(x, Quantized)]


def named_modules(model: nn.Module, patterns: Iterable[str]) -> Iterator[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        names = [pattern] if pattern in modules else [x for x in modules if fnmatchcase(x, pattern)]
        found = [modules[name] for name in names]
        if not found:
            near = next((f"*.{pattern}" for x in modules if x.endswith(f".{pattern}")), None)
            raise ValueError(
                f"exclude has {pattern!r}, which matches no name in the model's named_modules()."
                + (f" Did you mean {near!r}?" if near else "")
            )
        yield from (x for module in found for x in module.modules())


def _loaded_in_floats(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """What PEFT and sentence-transformers add to a model, and save on their own."""
    for module in model.modules():
        is_adapter = hasattr(type(module), "adapter_layer_names")
        for name, child in module.named_children():
            if (is_adapter and name not in _ADAPTED) or name == "prompt_encoder":
                yield from ((x, "it belongs to an adapter") for x in child.modules())
            elif type(module).__module__.startswith("sentence_transformers."):
                yield child, "sentence-transformers loads it only in floats"


def _floats_for_bytes(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state_dict of format 3 has those layers in int8 too."""
    if getattr(stored := state_dict.get(f"{prefix}weight"), "dtype", None) is torch.uint8:
        weight: Any = layer.weight
        restored = Int8Weight.restored(stored, weight.dtype, tuple(weight.shape))  # type: ignore[arg-type]
        state_dict[f"{prefix}weight"] = restored.dequantize()


def _follow_the_floats(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Bytes have no dtype. So those of a skeleton change theirs as its float parameters do."""
    dtypes = defaultdict(set)
    for name, x in model.named_parameters(prefix[:-1]):
        if x.is_floating_point() and not isinstance(x, Int8Weight) and name in state_dict:
            dtypes[x.dtype].add(state_dict[name].dtype)
    for x in model.parameters():
        if isinstance(x, Int8Weight) and x.is_meta and len(dtypes[x.dtype]) == 1:
            x.data = x.to(*dtypes[x.dtype])


def _by_weight(model: nn.Module) -> Iterable[list[tuple[nn.Module, str]]]:
    """For each matrix of floats, the modules that hold it and their names for it."""
    users = defaultdict(list)
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            if not nn.parameter.is_lazy(x) and x.dim() > 1 and not isinstance(x, Int8Weight):
                # By address, since loading with `assign` ties weights that are two objects.
                users[x.data_ptr() if is_strided(x) else id(x)].append((module, name))
    return users.values()


def _matrix(layer: Any) -> Tensor:
    """(outputs, inputs)."""
    kind: Any = quantized_class(layer)
    return layer.weight.t() if kind.transposed else layer.weight  # type: ignore[no-any-return]


def _obstacle(module: Any, name: str, is_tied: bool) -> str | None:
    if name != "weight" or quantized_class(module) is None:
        return "it is not exactly a Linear or an Embedding"
    if "forward" in vars(module) or getattr(module, "max_norm", None) is not None:
        return "its forward is patched, or changes its weight"
    weight = _matrix(module)
    is_ordinary = is_strided(weight) or (weight.is_meta and type(module.weight) is nn.Parameter)
    if not is_ordinary or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return "its weight is not an ordinary one in float32 or half precision on the CPU"
    if weight.shape[1] > int8.DEEPEST:
        return f"it has more than {int8.DEEPEST:,} inputs"
    is_short = isinstance(module, nn.Embedding) and not is_tied and len(weight) < _SMALLEST_TABLE
    if is_short or not gains(weight.shape):
        return "it is too small to gain"
    if weight.is_meta:
        return None
    low, high = weight.detach().aminmax()
    return None if low > -1e30 and high < 1e30 else "its weight is not finite"


def _convert(layers: list[Any], report: Report) -> None:
    matrix = _matrix(layers[0])
    sizes = matrix.shape[0], matrix.shape[1]
    with torch.inference_mode(False), torch.no_grad():
        packed = int8.pack(matrix)
        like = packed.new_empty(0, dtype=matrix.dtype)
    forms = [Int8Weight(packed, like, sizes, transposed).frozen() for transposed in (False, True)]
    weights = {x: forms[quantized_class(x).transposed] for x in layers}  # type: ignore[union-attr]
    report.done.update(type(layer).__name__ for layer in layers)
    report.bytes_before += matrix.nbytes
    report.bytes_after += packed.nbytes
    report.floats[id(layers[0].weight)] = layers[0].weight
    report.mapped += [(matrix.data_ptr(), matrix.nbytes)] if is_borrowed(matrix) else []
    for layer in layers if any(is_scaled(type(x)) for x in layers) else ():
        layer._has_scaled_table = True
    try:
        for layer in layers:
            hold(layer, weights[layer])
    except KeyboardInterrupt:  # Tied layers change together.
        for layer in layers:
            hold(layer, weights[layer])
        raise
