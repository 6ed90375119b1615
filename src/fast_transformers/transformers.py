"""Encoders and decoders that read whole sequences. x is (N, L, d_model) throughout."""

from torch import Tensor, nn

from ._blocks import DecoderBlock, EncoderBlock, Stack
from .attention._masks import (
    MaskError,
    MaskLike,
    is_unspecified,
    mask_or_all,
    mask_or_unspecified,
)
from .masking import BaseMask

__all__ = [
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]


class TransformerEncoderLayer(EncoderBlock):
    """x ← norm1(x + attention(x)), then x ← norm2(x + linear2(activation(linear1(x)))).

    Args:
        attention: An AttentionLayer.
        d_model: The width of x.
        d_ff: The hidden width; 4 · d_model by default.
        dropout: The rate for both branches and the hidden activations.
        activation: The name of a function in torch.nn.functional, or "swiglu", for which
            linear1 has 2 · d_ff outputs.
        event_dispatcher: A dispatcher, or the name of one.
        norm_first: Normalise what a branch reads, instead of the sum: x ← x + branch(norm(x)).
        normalization: "layer" for LayerNorm, or "rms" for RMSNorm.
    """

    def forward(
        self, x: Tensor, attn_mask: MaskLike = None, length_mask: MaskLike = None
    ) -> Tensor:
        """attn_mask (L, L) says who may see whom, and length_mask (N, L) which tokens are real."""
        attn_mask, length_mask = _self_masks(x, attn_mask, length_mask)
        y = self._branch(self.norm1, x)
        y = self.attention(
            y, y, y, attn_mask=attn_mask, query_lengths=length_mask, key_lengths=length_mask
        )
        return self._feed_forward(self.norm2, self._join(self.norm1, x, y))


class TransformerEncoder(Stack):
    """Encoder layers in a row, then `norm_layer` if there is one."""

    def forward(
        self, x: Tensor, attn_mask: MaskLike = None, length_mask: MaskLike = None
    ) -> Tensor:
        """attn_mask (L, L) says who may see whom, and length_mask (N, L) which tokens are real."""
        attn_mask, length_mask = _self_masks(x, attn_mask, length_mask)
        _check_causality(self.layers, "attention", attn_mask, "attn_mask")
        for layer in self.layers:
            x = layer(x, attn_mask=attn_mask, length_mask=length_mask)
            self._report(x)
        return self._finish(x)


class TransformerDecoderLayer(DecoderBlock):
    """A TransformerEncoderLayer with a second branch, which attends to `memory`."""

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        x_mask: MaskLike = None,
        x_length_mask: MaskLike = None,
        memory_mask: MaskLike = None,
        memory_length_mask: MaskLike = None,
    ) -> Tensor:
        """The arguments are those of TransformerDecoder."""
        x_mask, x_length_mask = _self_masks(x, x_mask, x_length_mask, "x_mask", "x_length_mask")
        memory_mask, memory_length_mask = _memory_masks(x, memory, memory_mask, memory_length_mask)
        y = self._branch(self.norm1, x)
        y = self.self_attention(
            y, y, y, attn_mask=x_mask, query_lengths=x_length_mask, key_lengths=x_length_mask
        )
        x = self._join(self.norm1, x, y)
        y = self.cross_attention(
            self._branch(self.norm2, x),
            memory,
            memory,
            attn_mask=memory_mask,
            query_lengths=x_length_mask,
            key_lengths=memory_length_mask,
        )
        return self._feed_forward(self.norm3, self._join(self.norm2, x, y))


class TransformerDecoder(Stack):
    """Decoder layers in a row, then `norm_layer` if there is one."""

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        x_mask: MaskLike = None,
        x_length_mask: MaskLike = None,
        memory_mask: MaskLike = None,
        memory_length_mask: MaskLike = None,
    ) -> Tensor:
        """Decode. With softmax self attention this is causal only if `x_mask` says so.

        Args:
            x: (N, L, d_model).
            memory: (N, S, width).
            x_mask: (L, L): which tokens each token may see.
            x_length_mask: (N, L): the real tokens.
            memory_mask: (L, S): which of the memory each token may see.
            memory_length_mask: (N, S): the real part of the memory.
        """
        x_mask, x_length_mask = _self_masks(x, x_mask, x_length_mask, "x_mask", "x_length_mask")
        memory_mask, memory_length_mask = _memory_masks(x, memory, memory_mask, memory_length_mask)
        _check_causality(self.layers, "self_attention", x_mask, "x_mask")
        for layer in self.layers:
            x = layer(
                x,
                memory,
                x_mask=x_mask,
                x_length_mask=x_length_mask,
                memory_mask=memory_mask,
                memory_length_mask=memory_length_mask,
            )
            self._report(x)
        return self._finish(x)


def _self_masks(
    x: Tensor,
    mask: MaskLike,
    lengths: MaskLike,
    mask_name: str = "attn_mask",
    lengths_name: str = "length_mask",
) -> tuple[BaseMask, BaseMask]:
    if x.dim() < 3:
        raise ValueError(f"x is {tuple(x.shape)}, but must be (N, L, d_model).")
    return (
        mask_or_unspecified(mask, mask_name, x, x),
        mask_or_all(lengths, lengths_name, x.shape[0], x),
    )


def _memory_masks(
    x: Tensor, memory: Tensor, mask: MaskLike, lengths: MaskLike
) -> tuple[BaseMask, BaseMask]:
    if memory.dim() < 3:
        raise ValueError(f"memory is {tuple(memory.shape)}, but must be (N, S, width).")
    return (
        mask_or_all(mask, "memory_mask", x.shape[1], memory),
        mask_or_all(lengths, "memory_length_mask", x.shape[0], memory),
    )


def _check_causality(layers: nn.ModuleList, child: str, mask: BaseMask, name: str) -> None:
    """Without a mask, the softmax layers of a hybrid stack would show the future to the rest."""
    if not is_unspecified(mask):
        return
    inner = [getattr(getattr(layer, child, None), "inner_attention", None) for layer in layers]
    causal = [getattr(one, "always_causal", False) for one in inner if one is not None]
    if any(causal) and not all(causal):
        raise MaskError(
            f"{name} is missing, but only some layers of this stack are causal without it. "
            f"Pass {name}=TriangularCausalMask(L)."
        )
