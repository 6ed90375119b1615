"""Encoders and decoders that take one token, (N, d_model), and return (output, state).

They have the constructors of their parallel twins, but for `skip_padding`, and their state_dict. A
step never changes the state it is given, so one state can be continued in several ways.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import transformers as parallel
from .._layers.blocks import DecoderBlock, EncoderBlock, Stack
from .._layers.padding import with_tame_padding
from .._masks.objects import MaskLike
from .._replay.steps import replayed
from .._support.torch_internals.tracing import is_eager
from .steps import PADDING, memory_lengths, prefill, real_tokens, state_or_memory, stepped
from .twin import Follower, twin_of

__all__ = [
    "RecurrentTransformerDecoder",
    "RecurrentTransformerDecoderLayer",
    "RecurrentTransformerEncoder",
    "RecurrentTransformerEncoderLayer",
]


@twin_of(parallel.TransformerEncoderLayer)
class RecurrentTransformerEncoderLayer(EncoderBlock):
    """TransformerEncoderLayer, token by token. Its state is that of its attention."""

    def forward(self, x: Tensor, state: Any = None, memory: Any = None) -> tuple[Tensor, Any]:
        """One step. `memory` is a deprecated name for `state`."""
        state = state_or_memory(state, memory)
        return replayed(self, self._step, x, state) or self._step(x, state)

    def _step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        norm = self.norm1
        y = self._branch(norm, x)
        y, state = self.attention(y, y, y, state)
        return self._feed_forward(self.norm2, self._join(norm, x, y)), state

    def prefill(
        self, x: Tensor, state: Any = None, *, length_mask: MaskLike = None
    ) -> tuple[Tensor, Any]:
        """The steps for all of x, (N, L, d_model), at once."""
        real = real_tokens(length_mask, x)
        if result := stepped(self, (x,), (), state, real):
            return result
        x = with_tame_padding(x, length_mask)
        y = self._branch(self.norm1, x)
        y, state = prefill(self.attention, (y, y, y), (), state, real)
        return self._feed_forward(self.norm2, self._join(self.norm1, x, y)), state


@twin_of(parallel.TransformerDecoderLayer)
class RecurrentTransformerDecoderLayer(DecoderBlock):
    """TransformerDecoderLayer, token by token. Its state is [self state, cross state]."""

    def forward(
        self, x: Tensor, memory: Tensor, memory_length_mask: MaskLike = None, state: Any = None
    ) -> tuple[Tensor, list[Any]]:
        """One step."""
        own, cross = (None, None) if state is None else state
        y = self._branch(self.norm1, x)
        y, own = self.self_attention(y, y, y, state=own)
        x = self._join(self.norm1, x, y)
        y = self._branch(self.norm2, x)
        lengths = memory_lengths(memory_length_mask, memory)
        y, cross = self.cross_attention(y, memory, memory, lengths, state=cross)
        return self._feed_forward(self.norm3, self._join(self.norm2, x, y)), [own, cross]

    def prefill(
        self,
        x: Tensor,
        memory: Tensor,
        memory_length_mask: MaskLike = None,
        state: Any = None,
        *,
        length_mask: MaskLike = None,
    ) -> tuple[Tensor, list[Any]]:
        """The steps for all of x, (N, L, d_model), at once."""
        real = real_tokens(length_mask, x)
        if result := stepped(self, (x,), (memory, memory_length_mask), state, real):
            return result
        own, cross = (None, None) if state is None else state
        x = with_tame_padding(x, length_mask)
        y = self._branch(self.norm1, x)
        y, own = prefill(self.self_attention, (y, y, y), (), own, real, ["state"])
        x = self._join(self.norm1, x, y)
        y = self._branch(self.norm2, x)
        context = memory, memory, memory_lengths(memory_length_mask, memory)
        y, cross = prefill(self.cross_attention, (y,), context, cross, by_name=["state"])
        return self._feed_forward(self.norm3, self._join(self.norm2, x, y)), [own, cross]


class _RecurrentStack(Stack):
    _follower: Follower | None = None  # Set by to_recurrent.

    def _follow(self) -> None:
        if self._follower is not None:
            self._follower.follow()

    def _through_layers(
        self,
        x: Tensor,
        state: Sequence[Any] | None,
        advance: Callable[[nn.Module, Tensor, Any], tuple[Tensor, Any]],
    ) -> tuple[Tensor, list[Any]]:
        layers = self.layers
        if state is None:
            state = [None] * len(layers)
        if len(state) != len(layers):
            raise ValueError(f"state has {len(state)} entries, but there are {len(layers)} layers.")
        new_state = []
        for layer, entry in zip(layers, state, strict=True):
            x, entry = advance(layer, x, entry)
            new_state.append(entry)
            self._report(x)
        return self._finish(x), new_state


@twin_of(parallel.TransformerEncoder)
class RecurrentTransformerEncoder(_RecurrentStack):
    """A causal TransformerEncoder, token by token. Its state is a list with an entry per layer."""

    def forward(
        self, x: Tensor, state: Sequence[Any] | None = None, memory: Sequence[Any] | None = None
    ) -> tuple[Tensor, list[Any]]:
        """One step: x is (N, d_model). `memory` is a deprecated name for `state`."""
        state = state_or_memory(state, memory)
        self._follow()
        return replayed(self, self._step, x, state) or self._step(x, state)

    def _step(self, x: Tensor, state: Sequence[Any] | None) -> tuple[Tensor, list[Any]]:
        return self._through_layers(x, state, lambda layer, x, entry: layer(x, entry))

    def prefill(
        self, x: Tensor, state: Sequence[Any] | None = None, *, length_mask: MaskLike = None
    ) -> tuple[Tensor, list[Any]]:
        """Read a prompt with the parallel kernels.

        A part that has a hook or a forward of its own goes token by token, and takes no padding.

        Args:
            x: (N, L, d_model).
            state: Where an earlier prefill or step left off.
            length_mask: (N, L): the real tokens. Later calls need no mask for this padding.

        Returns:
            The (N, L, d_model) outputs, and the state after each sample's last real token.
        """
        self._follow()
        real = real_tokens(length_mask, x)
        return stepped(self, (x,), (), state, real) or self._through_layers(
            x, state, lambda layer, x, entry: prefill(layer, (x,), (), entry, real)
        )


@twin_of(parallel.TransformerDecoder)
class RecurrentTransformerDecoder(_RecurrentStack):
    """A causal TransformerDecoder, token by token. Its state is a list with an entry per layer."""

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        memory_length_mask: MaskLike = None,
        state: Sequence[Any] | None = None,
    ) -> tuple[Tensor, list[Any]]:
        """One step: x is (N, d_model). `memory` (N, S, width) is projected on the first only."""
        self._follow()
        if state is not None and is_eager() and _adds_nothing(memory_length_mask, state):
            step = partial(self._step, None, None)
            if result := replayed(self, step, x, state):
                return result
        return self._step(memory, memory_length_mask, x, state)

    def _step(
        self, memory: Tensor | None, memory_length_mask: MaskLike, x: Tensor, state: Any
    ) -> tuple[Tensor, list[Any]]:
        return self._through_layers(
            x,
            state,
            lambda layer, x, entry: layer(
                x, memory, memory_length_mask=memory_length_mask, state=entry
            ),
        )

    def prefill(
        self,
        x: Tensor,
        memory: Tensor,
        memory_length_mask: MaskLike = None,
        state: Sequence[Any] | None = None,
        *,
        length_mask: MaskLike = None,
    ) -> tuple[Tensor, list[Any]]:
        """Read a prompt, (N, L, d_model), as RecurrentTransformerEncoder.prefill does."""
        self._follow()
        real = real_tokens(length_mask, x)
        context, by_name = (memory, memory_length_mask), ["memory_length_mask", "state"]
        return stepped(self, (x,), context, state, real) or self._through_layers(
            x, state, lambda layer, x, entry: prefill(layer, (x,), context, entry, real, by_name)
        )


def _adds_nothing(lengths: MaskLike, state: Any) -> bool:
    """Whether a memory's mask is missing, or says what a decoder's state remembers."""
    if lengths is None:
        return True
    try:
        # The sums of linear attention, whose second is 3-D, never read the mask again.
        keys = [cross[0] for _, cross in state if cross[1].dim() == 4]
        real = real_tokens(lengths, keys[0]) if keys else None
        remembered = [getattr(x, PADDING) for x in keys]
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ):  # The layers will say what is wrong.
        return False
    return all(
        x is real or (x is not None and real is not None and x.equal(real)) for x in remembered
    )
