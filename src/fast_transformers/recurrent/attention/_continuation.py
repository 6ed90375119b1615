"""The context in which a rule goes on from a state."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._masks.resolving import Masks
from ..._replay.cache import extend, growable, last
from ..._support.int8_mark import multiplies_caches
from ..._support.values import can_read
from ...attention.context import Context, Rotate, for_first_tokens
from ...feature_maps.base import FeatureMap
from ...functional import delta_attention, linear_attention, softmax_attention
from ...functional.block_steps import Summarized, is_summaries, summarized
from ...functional.blocks import checked_blocks
from ...functional.convolution import short_convolution
from ...functional.dense import suits_kernel
from ...functional.global_tokens import admitted, merged
from ...functional.int8 import cache_rows, is_cache
from ...functional.padding import padding_first, spanned
from ..states import as_history
from ._features import carried

State: TypeAlias = list[Tensor]


class Continuation(Context):
    """Causal attention of new tokens, after those that a state sums up.

    Each attention of the rule takes its tensors from the front of the state, and each convolution
    from the back. So the first two are always those of the first attention.
    """

    def __init__(
        self,
        state: State | None,
        real: Tensor | None,
        inputs: Tensor | None,
        is_step: bool,
        rotate_again: Rotate | None = None,
    ) -> None:
        super().__init__(Masks(True, real, None), inputs, None, rotate_again)
        self._given, self._is_step = state, is_step
        self._unread = [] if state is None else list(state)
        self._front: State = []
        self._back: State = []
        self._features: State = []

    def next_state(self) -> State:
        if self._unread:
            raise self._misfit(f"{len(self._unread)} fewer")
        return self._front + self._back

    def _take(self, count: int, end: int = 0) -> State | None:
        if self._given is None:
            return None
        if len(self._unread) < count:
            raise self._misfit("more")
        return [self._unread.pop(end) for _ in range(count)]

    def _misfit(self, kept: str) -> ValueError:
        return ValueError(
            f"state has {len(self._given or ())} tensors, but this attention keeps {kept}. "
            "Pass the state that the same model returned."
        )

    def _go_on(
        self, scan: Callable[..., Any], state: State | Tensor | None, *args: Any, **options: Any
    ) -> tuple[Tensor, Any]:
        """The output of a function that takes a state, and its next state."""
        y, state = scan(
            *args, key_mask=self._masks.key_mask, state=state, return_state=True, **options
        )
        return y, state

    def _linear(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        y, sums = self._go_on(linear_attention, self._take(2), q, k, v, causal=True, **options)
        self._front += [*sums, *self._features]
        self._features = []
        return y

    def _delta(self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any) -> Tensor:
        (memory,) = self._take(1) or (None,)
        y, memory = self._go_on(delta_attention, memory, q, k, v, beta, **options)
        self._front.append(memory)
        return y

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        (past,) = self._take(1, -1) or (None,)
        y, past = self._go_on(short_convolution, past, x, weight, bias, **options)
        self._back.insert(0, past)
        return y

    def _drawn(self, feature_map: FeatureMap, q: Tensor) -> FeatureMap:
        """Its features follow the two sums."""
        if self._given is None:
            super()._drawn(feature_map, q)
        feature_map, self._features, read = carried(feature_map, self._unread[2:], q.shape[0])
        del self._unread[2 : 2 + read]
        return feature_map

    def _steps_on_floats(self) -> bool:
        return self._is_step and not (self._unread and self._unread[0].dtype is torch.int8)

    def _for_listeners(self, weights: Tensor) -> Tensor:
        return weights.squeeze(2) if self._is_step else weights

    def _with_global_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, count: int, **options: Any
    ) -> Tensor:
        past, behind = self._unread[-3:], options["window"][0]
        if not self._is_step or (first := admitted(k, v, past, count, behind)) is None:
            return super()._with_global_tokens(q, k, v, count, **options)
        del self._unread[-3:]
        self._back[:0] = first.keys, first.values, first.seen
        near = self._in_window(q, k, v, first.is_near, options)
        if self._rotate_again is not None:
            (q,) = self._rotate_again(first.shift, q)
        options = for_first_tokens(options) | {"key_mask": first.is_filled}
        far = softmax_attention(q, first.keys, first.values, return_lse=True, **options)
        return merged(near, far)

    def _positions(self, k: Tensor, real: Tensor) -> Tensor:
        """The count of real tokens so far, (N,), is at the back of the state."""
        (seen,) = self._take(1, -1) or (real.new_zeros(len(real), dtype=torch.int64),)
        if seen.dtype != torch.int64:
            raise self._misfit("more")
        self._back.insert(0, seen + real.sum(1))
        return seen[:, None] + super()._positions(k, real)

    def _first_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        count: int,
        real: Tensor,
        positions: Tensor,
        **options: Any,
    ) -> Any:
        """Their keys and values, (N, count, H, ·), come before that count."""
        slots = torch.arange(count, device=k.device)
        kept = (self._take(2, -1) or [])[::-1]
        kept = kept or [x.new_zeros(len(x), count, *x.shape[2:]) for x in (k, v)]
        if k.shape[1] and not (can_read(positions) and (positions >= count).all()):
            hits = (real[..., None] & (positions[..., None] == slots))[..., None, None]
            places, is_new = hits.byte().argmax(1), hits.any(1)
            pairs = zip((k, v), kept, strict=True)
            kept = [x.take_along_dim(places, 1).where(is_new, old) for x, old in pairs]
        self._back[:0] = kept
        earlier = slots <= positions[:, None, :, None]
        return softmax_attention(q, kept[0], kept[1], mask=earlier, return_lse=True, **options)

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """The cache is [keys (N, H, T, E), values (N, H, T, D)], and after padding a mask.

        The summaries of its blocks may follow.
        """
        blocks = options.get("blocks") if options.get("window") is None else None
        window, real = options.pop("window", None), self._masks.key_mask
        kept = None if window is None else window[0] + 1
        if self._is_step:  # What is left of the cache is just what the query may see.
            cache = self._extended(k, v, kept)
            self._front += cache
            summaries = self._summaries(q, cache, blocks)
            if summaries is not None and "reweigh" not in options:
                options["blocks"] = summaries
            return self._read(q, cache, causal=False, **options)
        options["window"] = window
        cache = joined = self._extended(k, v, None)
        # Where distance counts, a hole does, as in a parallel pass. Padding at either end does not.
        distance_counts = any(options.get(x) is not None for x in ("alibi", "distance_bias"))
        distance_counts = distance_counts or window is not None
        if real is not None and distance_counts and not _is_in_place(joined[2], real):
            cache = _ends_first(joined, spanned(real))
        if real is None or cache is joined or self._given is None:
            y = self._read(q, joined, **options)
        else:
            order = padding_first(spanned(real))[:, :, None, None]
            y = self._read(q.take_along_dim(order, 1), cache, **options)
            back = order.argsort(1)
            if isinstance(y, tuple):
                y = y[0].take_along_dim(back, 1), y[1].take_along_dim(back[..., 0], 1)
            else:
                y = y.take_along_dim(back, 1)
        if kept is not None:  # Copies, since views would keep the whole prompt alive.
            cache = [growable(last(x, kept).clone()) for x in cache]
        elif len(cache) == 2:
            cache = list(map(as_history, cache))
        self._front += cache
        self._summaries(q, cache, blocks)
        return y

    def _summaries(self, q: Tensor, cache: State, blocks: Any) -> Summarized | None:
        """The state has them if there are blocks to choose from, and a kernel to read them."""
        before = self._unread.pop(0) if self._unread and is_summaries(self._unread[0]) else None
        if blocks is None:
            return None
        (size, top), keys = checked_blocks(blocks), cache[0]
        others = cache if before is None else [*cache, before]
        if not suits_kernel(q, others=others) or keys.dtype is torch.float64:
            return None
        if keys.shape[2] <= size * top or keys.requires_grad or not keys.numel():
            return None
        real = cache[2] if len(cache) == 3 else None
        if real is not None and real.shape != (keys.shape[0], keys.shape[2]):
            return None  # The attention refuses it.
        self._front.append(summarized(keys, real, size, before if self._is_step else None))
        return Summarized(size, top, self._front[-1])

    def _extended(self, k: Tensor, v: Tensor, kept: int | None) -> State:
        new, real = [k.transpose(1, 2), v.transpose(1, 2)], self._masks.key_mask
        if (cache := self._take(2)) is None:  # Copies, so that the caller may reuse its tensors.
            new += [] if real is None else [real]
            return [growable(x.clone(memory_format=torch.contiguous_format)) for x in new]
        if is_cache(cache[0]):
            new = [cache_rows(x, old.dtype) for x, old in zip(new, cache, strict=True)]
        for old, x in zip(cache, new, strict=True):
            if old.dim() != 4 or old.shape[1] != x.shape[1] or old.shape[3] != x.shape[3]:
                raise ValueError(
                    f"state holds a tensor of {tuple(old.shape)}, but this attention keeps "
                    f"(N, {x.shape[1]}, T, {x.shape[3]})."
                )
        if self._unread and self._unread[0].dtype == torch.bool:
            cache.append(self._unread.pop(0))
        elif real is not None:
            cache.append(_all_real(cache[0]))
        if len(cache) == 3:
            new.append(_all_real(new[0]) if real is None else real)
        return [extend(old, x, kept) for old, x in zip(cache, new, strict=True)]

    def _read(self, q: Tensor, cache: State, **options: Any) -> Any:
        """Attends from the last positions of the cache."""
        k, v = cache[0].transpose(1, 2), cache[1].transpose(1, 2)
        real = cache[2] if len(cache) == 3 else None
        if k.dtype is torch.int8 and multiplies_caches():
            options["int8"] = True
        return super()._softmax(q, k, v, key_mask=real, offset=k.shape[1] - q.shape[1], **options)


def _all_real(cache: Tensor) -> Tensor:
    return torch.ones(cache.shape[0], cache.shape[2], dtype=torch.bool, device=cache.device)


def _is_in_place(joined: Tensor, real: Tensor) -> bool:
    """Whether it is cheap to see that `_ends_first` would leave these newest positions alone."""
    if not (can_read(real) and real.shape[1]):
        return False
    return bool(real[:, -1].all() and (joined.shape == real.shape or real[:, 0].all()))


def _ends_first(cache: State, span: Tensor) -> State:
    """Moves to the front whatever lies outside the `span` of the newest positions."""
    keys, values, real = cache
    order = padding_first(
        torch.nn.functional.pad(span, (real.shape[1] - span.shape[1], 0), value=True)
    )
    moved = [x.take_along_dim(order[:, None, :, None], dim=2) for x in (keys, values)]
    return [*moved, real.gather(1, order)]
