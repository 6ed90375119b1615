"""What an inner attention is made of. Some wrap others."""

from typing import Any

from torch import nn

from ..attention import ConditionalFullAttention, GatedFullAttention
from ..attention.base import InnerAttention, SoftmaxAttention
from ..attention.full_attention import ExactSoftmax

#: Marks a window that a swap gave to layers that nobody named. It is not the model's own, so the
#: next swap replaces it whole, and one model can try type after type.
ON_TRIAL = "_window_is_on_trial"


def parts(attention: Any) -> list[Any]:
    """The attention itself, and all those within it."""
    within = list(attention.modules())[1:] if isinstance(attention, nn.Module) else []
    return [attention, *(x for x in within if isinstance(x, InnerAttention))]


def rules(attention: Any) -> list[Any]:
    """Those of its parts that weigh values themselves."""
    if isinstance(attention, ConditionalFullAttention):
        return rules(attention.full_attention) + rules(attention.other_attention)
    if isinstance(attention, GatedFullAttention) and attention.inner_attention is not None:
        return rules(attention.inner_attention)
    wrapped = [] if isinstance(attention, SoftmaxAttention) else parts(attention)[1:]
    return wrapped or [attention]


def softmaxes(attention: Any) -> list[SoftmaxAttention]:
    return [x for x in rules(attention) if isinstance(x, SoftmaxAttention)]


def window(attention: Any) -> tuple[int, int] | None:
    """That of its first part that slides."""
    windows = (x.window() for x in rules(attention) if isinstance(x, ExactSoftmax))
    return next(filter(None, windows), None)


def always_slides(attention: Any) -> bool:
    """Whether it has a window at every length, as "conditional-full:local" has not."""
    return all(window(x) for x in rules(attention))
