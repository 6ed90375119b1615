"""Self attention through a state of fixed size. Each type runs the rule of its parallel twin."""

from torch import Tensor

from ...attention._features import FeatureAttention
from ...attention._gated import DeltaRule, GatedLinearRule, RetentionRule
from ...attention._masks import MaskLike
from ...attention._scan import CausalScan, State
from .._steps import check_batch, check_token, real_tokens, state_or_memory


class _RecurrentScan(CausalScan):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: State | None = None,
        memory: State | None = None,
        *,
        inputs: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """One step on (N, H, ·) tensors. Types with gates need `inputs` (N, d_model)."""
        check_token("query", query, 3)
        state = state_or_memory(state, memory)
        if state is not None:
            check_batch(state, query)
        if inputs is not None:
            inputs = inputs.unsqueeze(1)
        q, k, v = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
        output, state = self._scan(q, k, v, None, state, inputs, keep_state=True)
        return output.squeeze(1), state

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        length_mask: MaskLike = None,
        inputs: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """The steps for (N, L, H, ·) tensors at once."""
        if state is not None:
            check_batch(state, queries)
        real = real_tokens(length_mask, keys)
        return self._scan(queries, keys, values, real, state, inputs, keep_state=True)


class RecurrentLinearAttention(FeatureAttention, _RecurrentScan):
    """CausalLinearAttention, token by token.

    The state is [Σ φ(k) vᵀ (N, H, F, D), Σ φ(k) (N, H, F)]. Random features are drawn only when
    a sequence starts.
    """


class RecurrentRetentionAttention(RetentionRule, _RecurrentScan):
    """RetentionAttention, token by token. The state is [S (N, H, E, D), z (N, H, E)]."""


class RecurrentGatedLinearAttention(GatedLinearRule, _RecurrentScan):
    """GatedLinearAttention, token by token. The state is [S (N, H, E, D), z (N, H, E)]."""


class RecurrentDeltaAttention(DeltaRule, _RecurrentScan):
    """DeltaAttention, token by token. The state is [S (N, H, E, D)]."""
