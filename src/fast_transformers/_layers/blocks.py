"""What parallel and recurrent encoders and decoders share: all but the calls to attention."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .._support.configured import Configured
from .._support.options import nearest_match, whole_number
from ..backends.portable import swiglu as swiglu
from ..events import EventDispatcher, IntermediateOutput
from .dense import Activation, add_dropped, normalize, project, project_dropped
from .slots import NormPair


def make_norm(normalization: str, width: int, eps: float | None = None) -> nn.Module:
    if normalization == "layer":
        return nn.LayerNorm(width, 1e-5 if eps is None else eps)
    if normalization == "rms":
        return nn.RMSNorm(width, eps=1e-6 if eps is None else eps)
    raise ValueError(f'normalization is {normalization!r}, but must be "layer" or "rms".')


def _find_activation(activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    found: Any = swiglu if activation == "swiglu" else getattr(functional, activation, None)
    if not callable(found):
        raise AttributeError(
            f'activation is {activation!r}, but must be "swiglu" or name a function of '
            f"torch.nn.functional. {nearest_match(activation, ['relu', 'gelu', 'silu', 'swiglu'])}"
        )
    return found  # type: ignore[no-any-return]


class Block(Configured):
    """Residual branches: one per attention, then the feed-forward network, each with a norm.

    A published model may fill two slots. A child `feed_forward` takes the place of `linear1`,
    `activation` and `linear2`. With `norm_first`, a norm may be a NormPair, or None.
    """

    norm1: nn.Module
    norm2: nn.Module

    def __init__(
        self,
        attentions: dict[str, Any],
        d_model: int,
        d_ff: int | None,
        dropout: float,
        activation: str | Activation,
        event_dispatcher: str | EventDispatcher,
        norm_first: bool,
        normalization: str,
        bias: bool | str,
        norm_eps: float | None,
    ) -> None:
        super().__init__()
        d_model = whole_number("d_model", d_model)
        d_ff = whole_number("d_ff", d_ff or 4 * d_model)
        # The order of the children is that of the state_dict.
        for name, attention in attentions.items():
            setattr(self, name, attention)
        self.linear1 = nn.Linear(
            d_model, 2 * d_ff if activation == "swiglu" else d_ff, bias is True
        )
        self.linear2 = nn.Linear(d_ff, d_model, bias is True)
        for branch in range(len(attentions) + 1):
            setattr(self, f"norm{branch + 1}", make_norm(normalization, d_model, norm_eps))
        self.dropout = nn.Dropout(dropout)
        self.activation = _find_activation(activation)
        self.norm_first = norm_first
        self.event_dispatcher = EventDispatcher.get(event_dispatcher)

    def _saved_options(self) -> dict[str, Any]:
        """Those that are kept under no name of their own."""
        first, second = (getattr(self, name, None) for name in ("linear1", "linear2"))
        return {
            "d_model": getattr(first, "in_features", 1),
            "d_ff": getattr(second, "in_features", 1),
            "dropout": getattr(self.dropout, "p", 0.0),
            "activation": "swiglu" if self.activation in (swiglu, None) else self.activation,
            "normalization": "rms" if isinstance(self.norm1, nn.RMSNorm) else "layer",
            "bias": getattr(first, "bias", None),
            "norm_eps": getattr(self.norm1, "eps", None),
        }

    def _branch(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        """What a residual branch reads."""
        if norm is None or not self.norm_first:
            return x
        return norm(x) if type(norm) is NormPair else normalize(norm, x)

    def _join(self, norm: nn.Module, x: Tensor, update: Tensor, dropout: Any = None) -> Tensor:
        """x once the branch's result is added."""
        if type(norm) is NormPair:
            update = normalize(norm.after, update)
        return add_dropped(None if self.norm_first else norm, x, update, dropout or self.dropout)

    def _feed_forward(self, norm: nn.Module, x: Tensor) -> Tensor:
        y = self._branch(norm, x)
        if (network := self._modules.get("feed_forward")) is not None:
            return self._join(norm, x, network(y), network.output_dropout)
        hidden = project_dropped(self.linear1, y, self.activation, self.dropout)
        return self._join(norm, x, project(self.linear2, hidden))


class EncoderBlock(Block):
    """Self attention, then the feed-forward network."""

    attention: Any

    def __init__(
        self,
        attention: Any,
        d_model: int,
        d_ff: int | None = None,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        event_dispatcher: str | EventDispatcher = "",
        *,
        norm_first: bool = False,
        normalization: str = "layer",
        bias: bool | str = True,
        norm_eps: float | None = None,
    ) -> None:
        options = (dropout, activation, event_dispatcher, norm_first, normalization, bias, norm_eps)
        super().__init__({"attention": attention}, d_model, d_ff, *options)


class DecoderBlock(Block):
    """Self attention, cross attention, then the feed-forward network."""

    self_attention: Any
    cross_attention: Any
    norm3: nn.Module

    def __init__(
        self,
        self_attention: Any,
        cross_attention: Any,
        d_model: int,
        d_ff: int | None = None,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        event_dispatcher: str | EventDispatcher = "",
        *,
        norm_first: bool = False,
        normalization: str = "layer",
        bias: bool | str = True,
        norm_eps: float | None = None,
    ) -> None:
        attentions = {"self_attention": self_attention, "cross_attention": cross_attention}
        options = (dropout, activation, event_dispatcher, norm_first, normalization, bias, norm_eps)
        super().__init__(attentions, d_model, d_ff, *options)


class Stack(Configured):
    """Layers in a row, then an optional norm."""

    def __init__(
        self,
        layers: Iterable[nn.Module],
        norm_layer: nn.Module | None = None,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm_layer
        self.event_dispatcher = EventDispatcher.get(event_dispatcher)

    def _saved_options(self) -> dict[str, Any]:
        return {"norm_layer": self.norm}

    def _report(self, x: Tensor) -> None:
        if self.event_dispatcher._wants(IntermediateOutput, self):
            self.event_dispatcher.dispatch(IntermediateOutput(self, x))

    def _finish(self, x: Tensor) -> Tensor:
        norm = self.norm
        return x if norm is None else normalize(norm, x)
