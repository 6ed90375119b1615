"""The masks that a switched model builds, and the one reader of any mask of transformers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import masking_utils

from ..._masks.pattern import Pattern, as_bools, find_in_rows, find_pattern
from ..._support.torch_functions import QUESTIONS
from ..._support.torch_internals.modes import as_plain_tensors, map_instances
from ..._support.values import can_read, require

_METADATA = QUESTIONS | {"__get__", "__set__"}


class PatternMask(Tensor):
    """Stands for the additive (N,1,L,S) mask of eager attention, and takes no memory.

    Most models only pass it on to the attention, which reads `pattern`. One that computes with it
    gets the real matrix.
    """

    pattern: Pattern
    matrix: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous or func is Tensor.detach:  # A checkpoint detaches its inputs.
            return args[0]
        if func.__name__ in _METADATA:
            with as_plain_tensors():
                answer = func(*args, **(kwargs or {}))
            if not isinstance(answer, Tensor):
                return answer
        args, kwargs = map_instances(cls, lambda mask: mask.matrix(), (args, kwargs or {}))
        return func(*args, **kwargs)


def build_mask(**request: Any) -> Tensor | None:
    """Our entry in transformers' AttentionMaskInterface."""
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    matrix = partial(masking_utils.eager_mask, **request)
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    # A static cache keeps its offset in a tensor, so that one compiled step serves all positions.
    static_step = shape[2] == 1 and isinstance(request.get("q_offset"), Tensor)
    if torch.compiler.is_compiling() or static_step or 0 in shape:
        return matrix()
    request["q_offset"] = int(request.get("q_offset", 0))
    pattern = _requested_pattern(request)
    if pattern is None:
        return matrix()
    blank = torch.zeros((), dtype=request.get("dtype"), device=request.get("device"))
    mask = blank.expand(shape).as_subclass(PatternMask)
    mask.pattern, mask.matrix = pattern, cache(partial(matrix, **request))
    return mask


def _requested_pattern(request: dict[str, Any]) -> Pattern | None:
    queries, keys, first_key = (
        request["q_length"],
        request["kv_length"],
        request.get("kv_offset", 0),
    )
    offset = request["q_offset"] - first_key

    def rows(start: int, count: int) -> Tensor:
        block = {"q_offset": request["q_offset"] + start, "q_length": count, "attention_mask": None}
        arguments: dict[str, Any] = request | block
        allowed = masking_utils.sdpa_mask(**arguments)
        assert allowed is not None  # The request forbids skipping it.
        return allowed[:, 0]

    rule = request.get("mask_function", masking_utils.causal_mask_function)
    if rule in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        pattern = Pattern(rule is masking_utils.causal_mask_function, offset)
    elif found := find_in_rows(rows, queries, keys, offset):
        pattern = found
    else:
        return None

    real = masking_utils.prepare_padding_mask(request.get("attention_mask"), keys, first_key)
    key_mask = None if real is None else real[:, first_key : first_key + keys].bool()
    # The unwritten end of a static cache is no padding: causality hides it.
    if key_mask is not None and key_mask[:, : offset + queries if pattern.causal else keys].all():
        key_mask = None
    decoder_flags = "is_encoder_decoder", "is_decoder", "add_cross_attention"
    may_cross = any(getattr(request.get("config"), flag, False) for flag in decoder_flags)
    own_keys = pattern.causal or (queries == keys and not may_cross)
    return pattern._replace(key_mask=key_mask, own_keys=own_keys)


def read_pattern(
    module: nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, extras: dict[str, Any]
) -> Pattern:
    """The pattern of one call, from its mask and its further keyword arguments."""
    queries, keys = q.shape[1], k.shape[1]
    causal = extras.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    if isinstance(mask, PatternMask):
        pattern = mask.pattern
    elif mask is not None:
        if mask.dim() != 4:
            raise ValueError(f"attention_mask arrived as {tuple(mask.shape)}, but must be 4-D.")
        pattern = Pattern(offset=max(keys - queries, 0), mask=mask, own_keys=causal)
    else:
        # A mask, where there is one, already holds the window.
        size = extras.get("sliding_window")
        window = (size - 1, size - 1) if size else None
        pattern = Pattern(causal, max(keys - queries, 0) if causal else 0, window, own_keys=causal)
    starts = _sequence_starts(q, k, extras)
    if starts is None:
        return pattern
    return pattern._replace(starts=starts if pattern.starts is None else starts | pattern.starts)


def _sequence_starts(q: Tensor, k: Tensor, extras: dict[str, Any]) -> Tensor | None:
    """Bool (N,L), if `cu_seq_lens_q` marks packed sequences.

    `position_ids` are not read here. Where they mean packing, transformers puts that in the mask.
    """
    limits, key_limits = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if limits is None:
        return None
    if q.shape[1] != k.shape[1] or not (key_limits is None or torch.equal(limits, key_limits)):
        raise ValueError(
            f"cu_seq_lens_q is {limits.tolist()}, but must equal cu_seq_lens_k, with no earlier "
            "tokens in the cache."
        )
    return marked_starts(q, None, limits)


def allowed_by(mask: Tensor) -> Tensor:
    """Bool: what a ready-made matrix does not block."""
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask.bool()


def simplified(pattern: Pattern, queries: int, keys: int, bands: bool = False) -> Pattern:
    """A ready-made matrix as bool if all it does is block, and as structure if it is causal.

    With `bands`, padding, a window and packed sequences become structure too.
    """
    mask = pattern.mask
    if mask is None or not mask.numel():
        return pattern
    mask = as_bools(mask, torch.finfo(mask.dtype).min if mask.is_floating_point() else 0)
    if pattern.own_keys and mask.shape[1:] == (1, queries, keys):
        # Only the mask tells how much of a static cache is written.
        found = find_pattern(mask, None)
        if found is not None and found.causal and found.window is None and found.starts is None:
            return found._replace(starts=pattern.starts, own_keys=True)
    if bands and mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys):
        return pattern._replace(key_mask=mask[:, 0, 0], mask=None)
    if bands and pattern.starts is None and mask.shape[1:] == (1, queries, keys):
        found = find_pattern(mask, None if pattern.own_keys else pattern.offset)
        if found is not None and (found.starts is None or len(mask) > 1):
            return found._replace(window=found.window or pattern.window)
    return pattern._replace(mask=mask)


def starts_of(labels: Tensor, step: int = 0) -> Tensor:
    """Bool (N,L): True at each row's first token, and where the labels do not rise by `step`."""
    return pad(labels.diff() != step, (1, 0), value=True)


def if_packed(starts: Tensor | None) -> Tensor | None:
    """None if it can be seen that no row holds two sequences."""
    return None if starts is None or (can_read(starts) and not starts[:, 1:].any()) else starts


def marked_starts(x: Tensor, seq_idx: Tensor | None, limits: Tensor | None) -> Tensor | None:
    """Bool (N,L) for x (N,L,...), if `seq_idx` or `cu_seq_lens_q` puts two sequences in a row."""
    if seq_idx is None and limits is None:
        return None
    batch, length = x.shape[:2]
    starts = starts_of(x.new_zeros(batch, length))
    if seq_idx is not None:
        if seq_idx.shape not in ((batch, length), (1, length)):
            raise ValueError(f"seq_idx is {tuple(seq_idx.shape)}, but must be {batch, length}.")
        starts = starts | starts_of(seq_idx)
    if limits is not None:
        rises = (limits[0] == 0) & (limits[-1] == batch * length) & (limits.diff() >= 0).all()
        require(rises, "cu_seq_lens_q must rise from 0 to the number of tokens.", ValueError)
        places = torch.arange(batch * length, device=x.device).view(batch, length)
        starts = starts | torch.isin(places, limits.to(x.device))
    return if_packed(starts)
