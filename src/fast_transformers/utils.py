"""From a trained model to generation: recurrent twins and their states."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from . import attention as parallel
from .recurrent import attention as recurrent
from .recurrent.transformers import (
    RecurrentTransformerDecoder,
    RecurrentTransformerDecoderLayer,
    RecurrentTransformerEncoder,
    RecurrentTransformerEncoderLayer,
)
from .transformers import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = ["make_mirror", "reorder_state", "to_recurrent"]

_Twins = Mapping[type[nn.Module], type[nn.Module]]
_STACKS: _Twins = {
    TransformerEncoder: RecurrentTransformerEncoder,
    TransformerDecoder: RecurrentTransformerDecoder,
}
_LAYERS: _Twins = {
    TransformerEncoderLayer: RecurrentTransformerEncoderLayer,
    TransformerDecoderLayer: RecurrentTransformerDecoderLayer,
}
_SELF: _Twins = {
    parallel.AttentionLayer: recurrent.RecurrentAttentionLayer,
    parallel.FullAttention: recurrent.RecurrentFullAttention,
    parallel.LocalAttention: recurrent.RecurrentLocalAttention,
    parallel.CausalLinearAttention: recurrent.RecurrentLinearAttention,
    parallel.RetentionAttention: recurrent.RecurrentRetentionAttention,
    parallel.GatedLinearAttention: recurrent.RecurrentGatedLinearAttention,
    parallel.DeltaAttention: recurrent.RecurrentDeltaAttention,
}
_CROSS: _Twins = {
    parallel.AttentionLayer: recurrent.RecurrentCrossAttentionLayer,
    parallel.FullAttention: recurrent.RecurrentCrossFullAttention,
    parallel.LinearAttention: recurrent.RecurrentCrossLinearAttention,
}
_ATTENTIONS = {"attention": _SELF, "self_attention": _SELF, "cross_attention": _CROSS}


def make_mirror(src_module: nn.Module, dst_module: nn.Module) -> None:
    """Give `dst_module` the very parameters and buffers of `src_module`, path by path."""
    pairs = []
    for path, source in src_module.named_modules(remove_duplicate=False):
        if source._parameters or source._buffers:
            try:
                pairs.append((source, dst_module.get_submodule(path)))
            except AttributeError:
                raise AttributeError(
                    f"src_module has weights in {path}, but dst_module has no such module."
                ) from None
    for source, target in pairs:
        for name, tensor in {**source._parameters, **source._buffers}.items():
            if tensor is not None:
                setattr(target, name, tensor)
        # Redraws and .to() replace buffers rather than fill them, so share the table itself.
        if source._buffers and source._buffers.keys() == target._buffers.keys():
            target._buffers = source._buffers


@overload
def to_recurrent(model: TransformerEncoder) -> RecurrentTransformerEncoder: ...
@overload
def to_recurrent(model: TransformerDecoder) -> RecurrentTransformerDecoder: ...
def to_recurrent(model: nn.Module) -> nn.Module:
    """The twin of an encoder or decoder that takes one token at a time.

    Its steps equal the model under a causal mask. It shares the model's parameters and buffers,
    so it follows further training. It starts in the model's mode, and then has its own.
    """
    twin: Any = _alias(model)
    _recast(twin, _STACKS, "model")
    for index, layer in enumerate(twin.layers):
        _recast(layer, _LAYERS, f"layers.{index}")
        for name, twins in _ATTENTIONS.items():
            if hasattr(layer, name):
                path = f"layers.{index}.{name}"
                _recast(getattr(layer, name), twins, path)
                _recast(getattr(layer, name).inner_attention, twins, f"{path}.inner_attention")
    return twin  # type: ignore[no-any-return]


def _alias(module: nn.Module) -> nn.Module:
    """A second tree of modules over the same tables of parameters and buffers."""
    alias = object.__new__(type(module))
    vars(alias).update(vars(module), _compiled_call_impl=None)
    alias._modules = {
        name: None if child is None else _alias(child) for name, child in module._modules.items()
    }
    return alias


def _recast(module: nn.Module, twins: _Twins, path: str) -> None:
    """Twins differ only in their methods, so one becomes the other by a change of class."""
    if type(module) not in twins or "forward" in vars(module):
        raise TypeError(
            f"{path} is a {type(module).__name__}, which has no known recurrent form. These do, "
            f"unmodified: {', '.join(known.__name__ for known in twins)}. For classes of your own, "
            "build the recurrent model and call make_mirror."
        )
    module.__class__ = twins[type(module)]
    # Hooks were written for the other signature.
    vars(module).update(
        {name: empty for name, empty in vars(nn.Module()).items() if "hook" in name}
    )


def reorder_state(state: Any, indices: Tensor | Sequence[int]) -> Any:
    """The state whose sample i is sample indices[i] of `state`, as beam search needs.

    Indices may repeat samples or leave them out. `state` itself is unchanged.
    """
    if state is None:
        return None
    rows = torch.as_tensor(indices, dtype=None if len(indices) else torch.int64)
    if rows.dim() != 1 or rows.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices is {tuple(rows.shape)} of {rows.dtype}, but must be 1-D integers."
        )
    if isinstance(state, Tensor):
        return state.index_select(0, rows.to(state.device))
    if not isinstance(state, (list, tuple)):
        raise TypeError(
            f"state holds a {type(state).__name__}, but must be nested lists of tensors."
        )
    return [reorder_state(part, rows) for part in state]
