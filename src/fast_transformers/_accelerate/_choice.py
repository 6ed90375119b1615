"""Which route each module of a model gets."""

import inspect
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .._layers.quantized import Quantized, QuantizedEmbedding
from .._support.names import names_in
from .._support.private_names import FAULTS
from .._support.torch_internals.modules import is_compiled_module
from ..backends import native
from ._handle import Acceleration
from .padding import SkipPadding, mask_argument
from .routes.adapters import Lora, is_lora
from .routes.int8_encoder import Int8Encoder
from .routes.route import Route, is_patched
from .routes.torch_layers import DecoderLayer, Dense, EncoderLayer, Int8Dense, MultiHead, Norm
from .routes.watch import WATCHED_NAMES, Unwatched, Watched

_PACKAGE = __name__.partition(".")[0]
_LAYERS: dict[type, type[Route]] = {
    nn.MultiheadAttention: MultiHead,
    nn.TransformerEncoderLayer: EncoderLayer,
    nn.TransformerDecoderLayer: DecoderLayer,
}
_PRODUCTS = "matmul", "bmm", "baddbmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d"
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def route_model(model: nn.Module, handle: Acceleration, skip_padding: bool) -> None:
    seen: set[nn.Module] = set()

    def add(kind: type[Route] | None, module: nn.Module) -> None:
        if kind is not None:
            handle.routes.append(handle.add(kind, module))

    def visit(module: nn.Module, watched: bool) -> None:
        """`watched` says that the module's caller runs under the mode."""
        if module in seen:
            return
        seen.add(module)
        if reason := _reason_to_leave(module):
            handle.left[type(module).__name__, reason] += 1
            return
        kind = _route_for(module)
        if (
            kind is not None
            and issubclass(kind, Dense)
            and not skip_padding
            and _torch_multiplies_as_fast(module)
        ):
            handle.left[type(module).__name__, "torch's products suit this processor"] += 1
            kind = None
        elif kind in (None, Watched) and (reason := _work_without_a_kernel(module)):
            handle.left[type(module).__name__, reason] += 1
        if kind is None and watched and not _passes_mode_on(module):
            kind = Unwatched
        add(kind, module)
        if adapter := _adapter(module):
            for assistant in adapter.assistants_for(module):
                add(assistant, module)
        if skips and module is not model and _may_get_padding(module):
            handle.add(SkipPadding, module)
        for child in module.children():
            # These routes do the work of such children, and can fuse it only with untouched ones.
            if not (
                kind in _LAYERS.values() and isinstance(child, (nn.Linear, nn.LayerNorm, Quantized))
            ):
                visit(child, watched if kind is None else issubclass(kind, Watched))

    # Compiled code cannot be given a lazy tensor, and our own stacks have an option for this.
    unfit = [x for x in model.modules() if _reason_to_leave(x)] if skip_padding else []
    skips = skip_padding and not unfit
    visit(model, watched=False)
    if skips:
        add(SkipPadding, model)
    elif skip_padding:
        reason = f"it holds a {type(unfit[0]).__name__}, so its padding is not skipped"
        handle.left[type(model).__name__, reason] += 1


def _may_get_padding(module: nn.Module) -> bool:
    """The layers of transformers get a mask that its models have made for attention."""
    is_layer = _package(type(module)) == "transformers" and not hasattr(module, "base_model_prefix")
    return not is_layer and mask_argument(module) is not None


def _reason_to_leave(module: nn.Module) -> str | None:
    if is_ours(module):
        return "it runs on our kernels already"
    if isinstance(module, torch.jit.ScriptModule) or is_compiled_module(module):
        return "it is compiled"
    return None


def _route_for(module: nn.Module) -> type[Route] | None:
    kind: Any = type(module)
    if is_patched(module):
        return Watched
    if kind.forward is nn.Module.forward:
        return None
    if kind.forward is nn.Linear.forward:
        return Dense
    if isinstance(module, Quantized):
        return Unwatched if isinstance(module, QuantizedEmbedding) else Int8Dense
    if kind.forward is nn.TransformerEncoder.forward and _holds_int8(module):
        return Int8Encoder
    if is_lora(module):
        return Lora
    if kind is nn.LayerNorm:
        return Norm
    if kind in _LAYERS:
        return _LAYERS[kind]
    calls = WATCHED_NAMES
    if adapter := _adapter(module):
        if route := adapter.route_for(module):
            return route  # type: ignore[no-any-return]
        calls |= {adapter.INTERFACE}
    if calls & _names_reached(kind):
        return Watched
    # Unknown code may call attention under any name. But the mode would slow our own models down,
    # and keep torch's encoder from stripping its padding.
    known = _package(kind) in ("torch", "transformers")
    return None if known or _holds_ours(module) or _is_encoder(module) else Watched


def _passes_mode_on(module: nn.Module) -> bool:
    """Whether the mode costs it less than a route would: it calls torch once, or not at all."""
    if _holds_ours(module) or _is_encoder(module):
        return type(module).forward is nn.Module.forward
    return _package(type(module)) == "torch" or type(module).forward is nn.Module.forward


def _is_encoder(module: nn.Module) -> bool:
    return isinstance(module, nn.TransformerEncoder)


def _torch_multiplies_as_fast(module: nn.Module) -> bool:
    """Whether a route around this dense layer could only add its own cost."""
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return not native.unavailable() and all(map(native.torch_is_tuned, dtypes))


def _work_without_a_kernel(module: nn.Module) -> str | None:
    """What takes time in a module's own forward, though no route does it."""
    kind: Any = type(module)
    names = {name.lower() for name in _names_reached(kind)}
    if names & WATCHED_NAMES:
        return None
    if "softmax" in names and not any(x.endswith(("router", "topk")) for x in names):
        return "it computes its attention, or another softmax, by hand"
    has_matrix = any(x.dim() > 1 for x in module.parameters(recurse=False))
    looks_up = "embedding" in type(module).__name__.lower()
    if (
        (has_matrix and not looks_up)
        or not names.isdisjoint(_PRODUCTS)
        or any("scan" in x for x in names)
    ):
        return "we have no kernel for what it computes"
    return None


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_ours(module: nn.Module) -> bool:
    """A quantised layer stands in anybody's model, so it does not count."""
    return _PACKAGE in map(_package, type(module).__mro__) and not isinstance(module, Quantized)


def _holds_int8(module: nn.Module) -> bool:
    return any(isinstance(x, Quantized) for x in module.modules())


def _holds_ours(module: nn.Module) -> bool:
    return any(
        is_ours(child) or (isinstance(child, _CONTAINERS) and _holds_ours(child))
        for child in module.children()
    )


def _adapter(module: nn.Module) -> ModuleType | None:
    """The routes for transformers, which is imported only for a model that came from it."""
    if "transformers" not in map(_package, type(module).__mro__) or FAULTS["transformers"]:
        return None
    try:
        from .huggingface import routes
    except (ImportError, AttributeError) as error:
        FAULTS["transformers"].append(f"transformers lacks a name that we rely on: {error}")
    return None if FAULTS["transformers"] else routes


@cache
def _names_reached(kind: type) -> frozenset[str]:
    """What `forward` mentions, and the methods that it mentions, and so on."""
    names, waiting = {"forward"}, ["forward"]
    while waiting:
        method = inspect.getattr_static(kind, waiting.pop(), None)
        if isinstance(method, FunctionType):
            waiting += (new := names_in(method) - names)
            names |= new
    return frozenset(names)
