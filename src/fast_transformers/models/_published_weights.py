"""The weights of transformers' checkpoints, under our names and in our layouts."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import GatedDeltaNetAttention, GatedFullAttention
from ._checkpoint import CONFIG, some

_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
# The vision tower, the layers that draft further tokens, and a table that old checkpoints hold.
_NOT_FOR_TEXT = re.compile(r"(visual|mtp)\.|.*rotary_emb\.inv_freq")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_BLOCK = {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}
_SOFTMAX = {"key_projection": "k_proj", "value_projection": "v_proj", "out_projection": "o_proj"}
_QK_NORMS = {"query_norm": "q_norm", "key_norm": "k_norm"}
_DELTA = {
    "beta_projection": "in_proj_b",
    "decay_projection": "in_proj_a",
    "gate_projection": "in_proj_z",
    "norm": "norm",
}


def fill(
    model: Any,
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    tied: bool,
    norms_add_one: bool,
    finish: Callable[[nn.Module], Any],
) -> None:
    """Gives each parameter of a model on the meta device its value. Every weight must be used.

    `finish` gets each part once that is whole.
    """
    named = ((_PREFIX.sub("", name), x) for name, x in weights.items())
    unread = {name: x for name, x in named if not _NOT_FOR_TEXT.match(name)}
    if tied and _EMBEDDING not in unread and _HEAD in unread:
        unread[_EMBEDDING] = unread.pop(_HEAD)
    # As in transformers, a head that differs from the embedding overrules the config.
    tied = tied and (_HEAD not in unread or torch.equal(unread[_HEAD], unread[_EMBEDDING]))
    source = _Source(unread, dtype, norms_add_one)
    source.copy(model.embedding, "embed_tokens")
    if tied:
        unread.pop(_HEAD, None)
        model.head.weight = model.embedding.weight
    else:
        source.copy(model.head, "lm_head")
    finish(nn.ModuleList([model.embedding, model.head]))
    for index, layer in enumerate(model.encoder.layers):
        _fill_layer(source, layer, f"layers.{index}")
        finish(layer)
    source.norm(model.encoder.norm, "norm")
    if unread:
        raise ValueError(f"The checkpoint has {some(unread)}, for which {CONFIG} has no place.")


class _Source:
    def __init__(self, unread: dict[str, Tensor], dtype: torch.dtype, norms_add_one: bool) -> None:
        self._unread, self._dtype, self._norms_add_one = unread, dtype, norms_add_one

    def take(self, name: str, *shape: int) -> Tensor:
        x = self._unread.pop(name, None)
        if x is None or x.shape != shape:
            found = "missing" if x is None else tuple(x.shape)
            raise ValueError(f"The weight {name} is {found}, but {CONFIG} calls for {shape}.")
        if not x.is_floating_point() or x.itemsize < 2:
            raise ValueError(
                f"The weight {name} is {x.dtype}: load the float model, with quantize=True."
            )
        return x

    def put(self, module: nn.Module, name: str, x: Tensor) -> None:
        x = x.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        setattr(module, name, nn.Parameter(x))

    def copy(self, module: nn.Module, theirs: str) -> None:
        for name, shape in _shapes(module):
            self.put(module, name, self.take(f"{theirs}.{name}", *shape))

    def norm(self, module: Any, theirs: str) -> None:
        weight = self.take(f"{theirs}.weight", *module.weight.shape)
        self.put(module, "weight", weight.double() + 1 if self._norms_add_one else weight)


def _shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, x.shape) for name, x in module.named_parameters(recurse=False)]


def _fill_layer(source: _Source, layer: Any, path: str) -> None:
    for ours, theirs in _BLOCK.items():
        source.norm(getattr(layer, ours), f"{path}.{theirs}")
    for name, (rows, *rest) in _shapes(layer.linear1):
        halves = (f"{path}.mlp.{half}_proj.{name}" for half in ("gate", "up"))
        source.put(
            layer.linear1, name, torch.cat([source.take(x, rows // 2, *rest) for x in halves])
        )
    source.copy(layer.linear2, f"{path}.mlp.down_proj")
    if isinstance(layer.attention.inner_attention, GatedDeltaNetAttention):
        _fill_delta(source, layer.attention, f"{path}.linear_attn")
    else:
        _fill_softmax(source, layer.attention, f"{path}.self_attn")


def _fill_softmax(source: _Source, layer: Any, path: str) -> None:
    for ours, theirs in _SOFTMAX.items():
        source.copy(getattr(layer, ours), f"{path}.{theirs}")
    for ours, theirs in _QK_NORMS.items() if layer.qk_norm else ():
        source.norm(getattr(layer, ours), f"{path}.{theirs}")
    if not isinstance(layer.inner_attention, GatedFullAttention):
        source.copy(layer.query_projection, f"{path}.q_proj")
        return
    # For each head in turn, q_proj has the rows of its query and then those of its gate.
    for name, (rows, *rest) in _shapes(layer.query_projection):
        both = source.take(f"{path}.q_proj.{name}", 2 * rows, *rest)
        queries, gates = both.unflatten(0, (layer.n_heads, 2, -1)).unbind(1)
        source.put(layer.query_projection, name, queries.flatten(0, 1))
        source.put(layer.inner_attention.gate_projection, name, gates.flatten(0, 1))


def _fill_delta(source: _Source, layer: Any, path: str) -> None:
    inner = layer.inner_attention
    linears = layer.query_projection, layer.key_projection, layer.value_projection
    rows = [linear.out_features for linear in linears]
    joined = source.take(f"{path}.in_proj_qkv.weight", sum(rows), inner.model_dimensions)
    for linear, weight in zip(linears, joined.split(rows), strict=True):
        source.put(linear, "weight", weight)
    taps = source.take(f"{path}.conv1d.weight", sum(rows), 1, inner.conv_size)
    source.put(inner.convolution, "weight", taps[:, 0])
    source.copy(inner, path)  # A_log and dt_bias.
    for ours, theirs in _DELTA.items():
        source.copy(getattr(inner, ours), f"{path}.{theirs}")
    source.copy(layer.out_projection, f"{path}.out_proj")


def published(model: Any, norms_add_one: bool) -> dict[str, Tensor]:
    """`fill` backwards: a model's weights under transformers' names."""
    found: dict[str, Tensor] = {}

    def copy(module: nn.Module, theirs: str) -> None:
        found.update({f"{theirs}.{name}": x for name, x in module.named_parameters(recurse=False)})

    def norm(module: Any, theirs: str) -> None:
        found[f"{theirs}.weight"] = module.weight - 1 if norms_add_one else module.weight

    copy(model.embedding, "model.embed_tokens")
    norm(model.encoder.norm, "model.norm")
    if model.head.weight is not model.embedding.weight:
        copy(model.head, "lm_head")
    for index, layer in enumerate(model.encoder.layers):
        path, outer = f"model.layers.{index}", layer.attention
        for ours, theirs in _BLOCK.items():
            norm(getattr(layer, ours), f"{path}.{theirs}")
        for name, x in layer.linear1.named_parameters():
            found[f"{path}.mlp.gate_proj.{name}"], found[f"{path}.mlp.up_proj.{name}"] = x.chunk(2)
        copy(layer.linear2, f"{path}.mlp.down_proj")
        if isinstance(inner := outer.inner_attention, GatedDeltaNetAttention):
            path += ".linear_attn"
            linears = outer.query_projection, outer.key_projection, outer.value_projection
            found[f"{path}.in_proj_qkv.weight"] = torch.cat([x.weight for x in linears])
            found[f"{path}.conv1d.weight"] = inner.convolution.weight[:, None]
            copy(inner, path)
            for ours, theirs in _DELTA.items():
                copy(getattr(inner, ours), f"{path}.{theirs}")
            copy(outer.out_projection, f"{path}.out_proj")
            continue
        path += ".self_attn"
        for ours, theirs in (_SOFTMAX | {"query_projection": "q_proj"}).items():
            copy(getattr(outer, ours), f"{path}.{theirs}")
        for ours, theirs in _QK_NORMS.items() if outer.qk_norm else ():
            norm(getattr(outer, ours), f"{path}.{theirs}")
        gates = (
            inner.gate_projection.named_parameters()
            if isinstance(inner, GatedFullAttention)
            else ()
        )
        for name, gate in gates:
            both = (
                x.unflatten(0, (outer.n_heads, -1)) for x in (found[f"{path}.q_proj.{name}"], gate)
            )
            found[f"{path}.q_proj.{name}"] = torch.cat(list(both), 1).flatten(0, 1)
    return found
