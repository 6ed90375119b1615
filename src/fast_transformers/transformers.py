"""Encoders and decoders that read whole sequences. x is (N, L, d_model) throughout."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from ._layers.blocks import DecoderBlock, EncoderBlock, Stack
from ._layers.padding import with_tame_padding
from ._masks.lengths import padding_mask
from ._masks.objects import MaskLike, is_unspecified, mask_or_all, mask_or_unspecified
from ._masks.resolving import rename_arguments, resolve_masks
from ._masks.rules import by_rule, real_tokens, rule_of
from ._replay.passes import may_replay_pass, replayed_pass
from ._support.values import MaskError
from .events import EventDispatcher
from .functional.checks import checked_cu_seqlens
from .functional.rotary import checked_positions
from .masking import BaseMask, TriangularCausalMask

__all__ = [
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

# What the caller of a layer wrote for the keys, the attention mask and the two length masks.
_ENCODER_NAMES = "x", "attn_mask", "length_mask", "length_mask"
_SELF_NAMES = "x", "x_mask", "x_length_mask", "x_length_mask"
_CROSS_NAMES = "memory", "memory_mask", "x_length_mask", "memory_length_mask"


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
        bias: Whether the two Linears have one. With "qkv" they do not.
        norm_eps: 1e-5 for LayerNorm and 1e-6 for RMSNorm by default.
    """

    def forward(
        self,
        x: Tensor,
        attn_mask: MaskLike = None,
        length_mask: MaskLike = None,
        *,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The arguments are those of TransformerEncoder."""
        attn_mask, length_mask = _self_masks(x, attn_mask, length_mask)
        x = with_tame_padding(x, length_mask)
        y = self._branch(self.norm1, x)
        masks = attn_mask, length_mask, length_mask
        y = _attend(self.attention, y, y, *masks, _ENCODER_NAMES, cu_seqlens, positions)
        return self._feed_forward(self.norm2, self._join(self.norm1, x, y))


class TransformerEncoder(Stack):
    """Encoder layers in a row, then `norm_layer` if there is one.

    With `skip_padding`, the layers see only the real tokens, packed, so that padding costs nothing.
    Padded positions then give zeros, and take up no room in a window.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        norm_layer: nn.Module | None = None,
        event_dispatcher: str | EventDispatcher = "",
        *,
        skip_padding: bool = False,
    ) -> None:
        super().__init__(layers, norm_layer, event_dispatcher)
        self.skip_padding = skip_padding

    def forward(
        self,
        x: Tensor,
        attn_mask: MaskLike = None,
        length_mask: MaskLike = None,
        *,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Encode.

        Args:
            x: (N, L, d_model).
            attn_mask: (L, L): which tokens each token may see.
            length_mask: (N, L): the real tokens.
            cu_seqlens: The boundaries [0, ..., L] of sequences packed along L, with N = 1.
            positions: Integers (N or 1, L) for rotary layers, which otherwise count real tokens.
        """
        attn_mask, length_mask = _self_masks(x, attn_mask, length_mask)
        _check_causality(self.layers, "attention", attn_mask, "attn_mask")
        if self.skip_padding and cu_seqlens is None and x.shape[0]:
            real = padding_mask(length_mask, x, "length_mask")
            if real is not None:
                return self._encode_real(x, attn_mask, real, positions)
        return self._encode(x, attn_mask, length_mask, cu_seqlens, positions)

    def _encode(
        self,
        x: Tensor,
        attn_mask: MaskLike,
        length_mask: MaskLike,
        cu_seqlens: Tensor | None,
        positions: Tensor | None,
    ) -> Tensor:
        attn_mask, length_mask = _self_masks(x, attn_mask, length_mask)
        cu_seqlens = _read_once(cu_seqlens, x)
        if may_replay_pass(self, x) and (rule := rule_of(attn_mask, x, x)):
            real, tokens = real_tokens(length_mask, x), "NL" if cu_seqlens is None else ".L"
            inputs = real and (x, *real, cu_seqlens, positions)
            axes = f"{tokens}.", tokens, "B", tokens
            if inputs and (y := replayed_pass(self, _encode, inputs, axes, rule)) is not None:
                return y
        extras = _given(cu_seqlens, positions)
        for layer in self.layers:
            x = layer(x, attn_mask=attn_mask, length_mask=length_mask, **extras)
            self._report(x)
        return self._finish(x)

    def _encode_real(
        self, x: Tensor, attn_mask: BaseMask, real: Tensor, positions: Tensor | None
    ) -> Tensor:
        causal, _, pattern = resolve_masks(x[:, :, None], x[:, :, None], attn_mask, None)
        if pattern is not None:
            raise MaskError("attn_mask has a pattern, but with skip_padding it can only be causal.")
        places = real.flatten().nonzero()[:, 0]
        tokens = x.flatten(0, 1).index_select(0, places)[None]
        mask = TriangularCausalMask(len(places), device=x.device) if causal else None
        if positions is not None:
            positions = checked_positions(positions, x, x).expand(real.shape)[real][None]
        cu_seqlens = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        y = self._encode(tokens, mask, None, cu_seqlens, positions)[0]
        padded = y.new_zeros(real.numel(), y.shape[1]).index_copy_(0, places, y)
        return padded.view(*real.shape, y.shape[1])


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
        *,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """The arguments are those of TransformerDecoder."""
        x_mask, x_length_mask = _self_masks(x, x_mask, x_length_mask, "x_mask", "x_length_mask")
        memory_mask, memory_length_mask = _memory_masks(x, memory, memory_mask, memory_length_mask)
        x = with_tame_padding(x, x_length_mask)
        y = self._branch(self.norm1, x)
        y = _attend(
            self.self_attention, y, y, x_mask, x_length_mask, x_length_mask, _SELF_NAMES, cu_seqlens
        )
        x = self._join(self.norm1, x, y)
        y = self._branch(self.norm2, x)
        masks = memory_mask, x_length_mask, memory_length_mask
        y = _attend(self.cross_attention, y, memory, *masks, _CROSS_NAMES)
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
        *,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Decode. With softmax self attention this is causal only by `x_mask` or `causal=True`.

        Args:
            x: (N, L, d_model).
            memory: (N, S, width).
            x_mask: (L, L): which tokens each token may see.
            x_length_mask: (N, L): the real tokens.
            memory_mask: (L, S): which of the memory each token may see.
            memory_length_mask: (N, S): the real part of the memory.
            cu_seqlens: The boundaries of sequences packed along L, with N = 1. They all read the
                one memory, as far as `memory_mask` lets them.
        """
        x_mask, x_length_mask = _self_masks(x, x_mask, x_length_mask, "x_mask", "x_length_mask")
        memory_mask, memory_length_mask = _memory_masks(x, memory, memory_mask, memory_length_mask)
        _check_causality(self.layers, "self_attention", x_mask, "x_mask")
        if cu_seqlens is None and may_replay_pass(self, x):
            rules = rule_of(x_mask, x, x), rule_of(memory_mask, x, memory)
            real = real_tokens(x_length_mask, x)
            memory_real = real_tokens(memory_length_mask, memory)
            if real and memory_real and all(rules):
                inputs, axes = (x, memory, *real, *memory_real), ("NL.", "NS.", "NL", "NS")
                if (y := replayed_pass(self, _decode, inputs, axes, *rules)) is not None:
                    return y
        cu_seqlens = _read_once(cu_seqlens, x)
        for layer in self.layers:
            x = layer(
                x,
                memory,
                x_mask=x_mask,
                x_length_mask=x_length_mask,
                memory_mask=memory_mask,
                memory_length_mask=memory_length_mask,
                **_given(cu_seqlens),
            )
            self._report(x)
        return self._finish(x)


def _encode(
    encoder: TransformerEncoder,
    x: Tensor,
    real: Tensor | None,
    cu_seqlens: Tensor | None,
    positions: Tensor | None,
    rule: type[BaseMask],
) -> Tensor:
    """A pass as it is recorded: its masks are tensors and rules."""
    return encoder._encode(x, by_rule(rule, x, x), real, cu_seqlens, positions)


def _decode(
    decoder: TransformerDecoder,
    x: Tensor,
    memory: Tensor,
    real: Tensor | None,
    memory_real: Tensor | None,
    *rules: type[BaseMask],
) -> Tensor:
    masks = by_rule(rules[0], x, x), real, by_rule(rules[1], x, memory), memory_real
    return decoder.forward(x, memory, *masks)


def _attend(
    attention: Callable[..., Tensor],
    x: Tensor,
    memory: Tensor,
    mask: BaseMask,
    query_lengths: BaseMask,
    key_lengths: BaseMask,
    names: tuple[str, str, str, str],
    cu_seqlens: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    try:
        return attention(
            x,
            memory,
            memory,
            attn_mask=mask,
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            **_given(cu_seqlens, positions),
        )
    except ValueError as error:
        rename_arguments(
            error,
            queries="x",
            keys=names[0],
            values=names[0],
            attn_mask=names[1],
            query_lengths=names[2],
            key_lengths=names[3],
            length_mask=names[3],
        )
        raise


def _read_once(cu_seqlens: Tensor | None, x: Tensor) -> Tensor | None:
    """A checked copy, whose values the layers can have without waiting for a device."""
    return checked_cu_seqlens(cu_seqlens, x, x)


def _given(cu_seqlens: Tensor | None, positions: Tensor | None = None) -> dict[str, Tensor]:
    """Each keyword only where it is needed, since users' own layers may not take it."""
    given = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
    return given if positions is None else given | {"positions": positions}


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
    causal = [
        getattr(attention, "causal", False)
        or getattr(attention.inner_attention, "always_causal", False)
        for attention in (getattr(layer, child, None) for layer in layers)
        if attention is not None and hasattr(attention, "inner_attention")
    ]
    if any(causal) and not all(causal):
        raise MaskError(
            f"{name} is missing, but only some layers of this stack are causal without it. "
            f"Pass {name}=TriangularCausalMask(L), or build it with causal=True."
        )
