"""Gives a Body on the meta device the very weights of a live model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._layers.layouts import TransposedLinear
from .._layers.quantized import hold
from .._layers.quantized_weight import Int8Weight
from ..events import EventDispatcher
from .body import Body
from .links import Link, find
from .plan import Unimplemented

_TABLE_OPTIONS = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"


def fill(body: Body, model: nn.Module, links: Iterable[Link], is_transposed: bool) -> None:
    for paths, theirs in links:
        if (ours := find(body, paths[0])) is None:
            continue
        live = find(model, theirs.path) or find(model, theirs.other_path or "")
        parent, _, name = paths[0].rpartition(".")
        owner = body.get_submodule(parent)
        if type(live) is nn.Identity and name == "norm1":
            owner.norm1 = None  # type: ignore[assignment]
            continue
        if len(paths) > 1:
            del owner.query_projection, owner.key_projection, owner.value_projection
            ours = nn.Linear(ours.in_features, 3 * ours.out_features, device="meta")
            name = "qkv_projection"
        setattr(owner, name, _holder(ours, live, theirs.path, is_transposed))
    device, unheard = next(body.parameters()).device, EventDispatcher()
    for module in body.modules():
        if hasattr(module, "event_dispatcher"):  # Their model sends no events of ours.
            vars(module)["event_dispatcher"] = unheard
        # Buffers hold no weights, only what the config implies.
        module._buffers.update({name: x.to(device) for name, x in module.named_buffers("", False)})


def _holder(ours: Any, live: Any, path: str, is_transposed: bool) -> nn.Module:
    """`ours` with the weights of `live`, or the module that they need in its place."""
    held = {} if live is None else live._parameters
    weight, bias = held.get("weight"), held.get("bias")
    is_transposed = is_transposed and type(ours) is nn.Linear
    shape = ours.weight.shape[::-1] if is_transposed else ours.weight.shape
    if type(ours) is nn.Embedding and weight is not None:  # Tables are resized apart.
        shape = len(weight), shape[1]
        vars(ours).update({x: getattr(live, x) for x in _TABLE_OPTIONS}, num_embeddings=shape[0])
    if weight is None or weight.shape != shape or (bias is not None and not hasattr(ours, "bias")):
        raise Unimplemented(f"{path} is not the {tuple(shape)} weight that its config calls for.")
    if is_transposed:
        return TransposedLinear(weight, bias)
    if isinstance(weight, Int8Weight):
        hold(ours, weight)
    else:
        ours.weight = weight
    if hasattr(ours, "bias"):
        ours.bias = bias
    return ours  # type: ignore[no-any-return]


def check_dtypes(body: Body, clamps_float16: bool) -> None:
    dtypes = {x.dtype for x in body.parameters()}
    if len(dtypes) > 1:
        raise Unimplemented(f"Its weights differ in dtype: {', '.join(sorted(map(str, dtypes)))}.")
    if clamps_float16 and torch.float16 in dtypes:
        raise Unimplemented("Its dtype is float16, in which it clamps what overflows.")
