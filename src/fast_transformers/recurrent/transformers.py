"""Encoders and decoders that take one token, (N, d_model), and return (output, state).

They have the constructors and the state_dict of their parallel twins. A step never changes the
state it is given, so one state can be continued in several ways.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._blocks import DecoderBlock, EncoderBlock, Stack
from ..attention._masks import MaskLike
from ._fused_step import fused_step
from ._steps import memory_lengths, prefill, real_tokens, state_or_memory

__all__ = [
    "RecurrentTransformerDecoder",
    "RecurrentTransformerDecoderLayer",
    "RecurrentTransformerEncoder",
    "RecurrentTransformerEncoderLayer",
]


class RecurrentTransformerEncoderLayer(EncoderBlock):
    """TransformerEncoderLayer, token by token. Its state is that of its attention."""

    def forward(self, x: Tensor, state: Any = None, memory: Any = None) -> tuple[Tensor, Any]:
        """One step. `memory` is a deprecated name for `state`."""
        state = state_or_memory(state, memory)
        if fused := fused_step(self, x, state):
            return fused
        norm = self.norm1
        y = self._branch(norm, x)
        y, state = self.attention(y, y, y, state)
        return self._feed_forward(self.norm2, self._join(norm, x, y)), state

    def prefill(
        self, x: Tensor, state: Any = None, *, length_mask: MaskLike = None
    ) -> tuple[Tensor, Any]:
        """The steps for all of x, (N, L, d_model), at once."""
        y = self._branch(self.norm1, x)
        y, state = prefill(self.attention, (y, y, y), (), state, real_tokens(length_mask, x))
        return self._feed_forward(self.norm2, self._join(self.norm1, x, y)), state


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
        own, cross = (None, None) if state is None else state
        y = self._branch(self.norm1, x)
        y, own = prefill(self.self_attention, (y, y, y), (), own, real_tokens(length_mask, x))
        x = self._join(self.norm1, x, y)
        y = self._branch(self.norm2, x)
        lengths = memory_lengths(memory_length_mask, memory)
        y, cross = prefill(self.cross_attention, (y,), (memory, memory, lengths), cross)
        return self._feed_forward(self.norm3, self._join(self.norm2, x, y)), [own, cross]


class _RecurrentStack(Stack):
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


class RecurrentTransformerEncoder(_RecurrentStack):
    """A causal TransformerEncoder, token by token. Its state is a list with an entry per layer."""

    def forward(
        self, x: Tensor, state: Sequence[Any] | None = None, memory: Sequence[Any] | None = None
    ) -> tuple[Tensor, list[Any]]:
        """One step: x is (N, d_model). `memory` is a deprecated name for `state`."""
        state = state_or_memory(state, memory)
        return self._through_layers(x, state, lambda layer, x, entry: layer(x, entry))

    def prefill(
        self, x: Tensor, state: Sequence[Any] | None = None, *, length_mask: MaskLike = None
    ) -> tuple[Tensor, list[Any]]:
        """Read a prompt with the parallel kernels.

        Args:
            x: (N, L, d_model).
            state: Where an earlier prefill or step left off.
            length_mask: (N, L): the real tokens. Later calls need no mask for this padding.

        Returns:
            The (N, L, d_model) outputs, and the state after each sample's last real token.
        """
        real = real_tokens(length_mask, x)
        return self._through_layers(
            x, state, lambda layer, x, entry: prefill(layer, (x,), (), entry, real)
        )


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
        real = real_tokens(length_mask, x)
        context = (memory, memory_length_mask)
        return self._through_layers(
            x, state, lambda layer, x, entry: prefill(layer, (x,), context, entry, real)
        )
