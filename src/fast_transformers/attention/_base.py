"""What the built-in inner attentions have in common."""

from torch import nn

from .._shortcuts import dropout_rate
from ..events import EventDispatcher


class InnerAttention(nn.Module):
    """A rule for weighting values. Layers read the three flags from any attention that has them."""

    #: It can only be causal, and takes a missing attention mask to mean that.
    always_causal = False
    #: It takes keys and values with fewer heads than the queries. Otherwise layers repeat them.
    grouped_heads = False
    #: Layers also pass `inputs=`, their unprojected input.
    needs_input = False

    def __init__(self, event_dispatcher: str | EventDispatcher = "") -> None:
        super().__init__()
        self.event_dispatcher = EventDispatcher.get(event_dispatcher)


class SoftmaxAttention(InnerAttention):
    """The options of every type that takes a softmax of softmax_temp · q·k."""

    def __init__(
        self,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(event_dispatcher)
        self.softmax_temp = softmax_temp
        self.dropout = nn.Dropout(attention_dropout)

    @property
    def _scale(self) -> float | None:
        """The functional layer's `scale`: None, meaning 1/√E, if softmax_temp is None or 0."""
        return self.softmax_temp or None

    @property
    def _dropout_rate(self) -> float:
        """The functional layer's `dropout`: 0 in eval mode."""
        return dropout_rate(self.dropout)
