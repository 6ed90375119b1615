"""The recurrent forms that programs import by name. Other types get theirs when they need one."""

from ... import attention as parallel
from ..twin import twin_of
from .stepping import Stepping


@twin_of(parallel.FullAttention)
class RecurrentFullAttention(Stepping, parallel.FullAttention):
    """Causal FullAttention, token by token.

    The state is [keys (N, H, T, E), values (N, H, T, D)]. After a padded prompt, a bool (N, T)
    mask of the real ones follows.
    """


@twin_of(parallel.LocalAttention)
class RecurrentLocalAttention(Stepping, parallel.LocalAttention):
    """Causal LocalAttention, token by token.

    The state is RecurrentFullAttention's, cut to the last local_context // 2 + 1 tokens. With
    global_tokens, their keys and values follow, and then the count of real tokens.
    """


@twin_of(parallel.CausalLinearAttention)
class RecurrentLinearAttention(Stepping, parallel.CausalLinearAttention):
    """CausalLinearAttention, token by token.

    The state is [Σ φ(k) vᵀ (N, H, F, D), Σ φ(k) (N, H, F)]. Random features are drawn only when
    a sequence starts.
    """


@twin_of(parallel.RetentionAttention)
class RecurrentRetentionAttention(Stepping, parallel.RetentionAttention):
    """RetentionAttention, token by token. The state is [S (N, H, E, D), z (N, H, E)]."""


@twin_of(parallel.GatedLinearAttention)
class RecurrentGatedLinearAttention(Stepping, parallel.GatedLinearAttention):
    """GatedLinearAttention, token by token. The state is [S (N, H, E, D), z (N, H, E)]."""


@twin_of(parallel.DeltaAttention)
class RecurrentDeltaAttention(Stepping, parallel.DeltaAttention):
    """DeltaAttention, token by token. The state is [S (N, H, E, D)]."""
