"""From a trained model to generation: recurrent twins and their states."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from ._layers.blocks import Stack
from .masking import BaseMask, FullMask, LengthMask
from .recurrent.attention.stepping import stepping_class
from .recurrent.calling import lost_in_a_twin
from .recurrent.states import is_memory, reordered, reordered_memory
from .recurrent.transformers import RecurrentTransformerDecoder, RecurrentTransformerEncoder
from .recurrent.twin import Follower, declared_twin
from .transformers import TransformerDecoder, TransformerEncoder

__all__ = ["make_mirror", "reorder_state", "to_recurrent"]

_ROLES = {"attention": "self", "self_attention": "self", "cross_attention": "cross"}


class _NoTwinError(TypeError, RuntimeError):
    """A part of a model that cannot step: from the start, or since it was changed."""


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
    and follows its later changes, such as an adapter. It starts in the model's mode, and then has
    its own.

    A hook or a patched forward on the stack, a layer or an attention expects whole sequences. It
    is refused with a TypeError, now or at the first call after it came. Hook the twin instead.
    """
    follower = Follower(model, _recurrent_class)
    vars(follower.twin)["_follower"] = follower
    return follower.twin


def _recurrent_class(module: nn.Module, path: tuple[str, ...]) -> type[nn.Module] | None:
    """Twins differ only in their methods. None for a module that serves both forms."""
    kind = type(module)
    match path:
        case ():
            twin = declared_twin(kind) if isinstance(module, Stack) else None
        case ("layers", _):
            twin = declared_twin(kind)
        case ("layers", _, name, "inner_attention") if _ROLES.get(name) == "self":
            twin = stepping_class(kind)
        case ("layers", _, name) | ("layers", _, name, "inner_attention") if name in _ROLES:
            twin = declared_twin(kind, _ROLES[name])
        case _:
            return None
    where = ".".join(path) or "model"
    if twin is None:
        raise _NoTwinError(
            f"{where} is a {kind.__name__}, which has no known recurrent form. "
            "The library's encoders and decoders do, with any self attention that can be causal "
            "and states its rule as `attend`, and full or linear cross attention. For other "
            "classes, build the recurrent model and call make_mirror."
        )
    if lost := lost_in_a_twin(module):
        raise _NoTwinError(
            f"{where} has {lost}, which expects whole sequences, so a twin cannot run it. Remove "
            "it, and give the twin one for steps. Or build the recurrent model and call "
            "make_mirror, which shares only the weights."
        )
    return twin


def reorder_state(state: Any, indices: Tensor | Sequence[int]) -> Any:
    """The state whose sample i is sample indices[i] of `state`, as beam search needs.

    Indices may repeat samples or leave them out. `state` itself is unchanged. It may also
    be, or hold, the memory and its length mask.
    """
    if state is None:
        return None
    rows = torch.as_tensor(indices, dtype=None if len(indices) else torch.int64)
    if rows.dim() != 1 or rows.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices is {tuple(rows.shape)} of {rows.dtype}, but must be 1-D integers."
        )
    if isinstance(state, Tensor):
        return reordered(state, rows)
    if type(state) is LengthMask:
        return LengthMask(reorder_state(state.lengths, rows), max_len=state.shape[1])
    if isinstance(state, BaseMask):
        return FullMask(reorder_state(state.bool_matrix, rows))
    if not isinstance(state, (list, tuple)):
        raise TypeError(
            f"state holds a {type(state).__name__}, but must be nested lists of tensors."
        )
    if is_memory(state):
        return reordered_memory(state[0], state[1], rows)
    return [reorder_state(part, rows) for part in state]
