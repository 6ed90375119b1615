"""Improved clustered attention (Vyas et al. 2020)."""

from ._approximate import TopKeyClustering


class ImprovedClusteredAttention(TopKeyClustering, name="improved-clustered", bits=63):
    """Clustered attention, exact on the keys that matter most: O((L + S) · clusters + L · topk).

    Let a be the weights of the cluster's mean query, T its `topk` best keys and m = Σ_{j∈T} a_j:

        y_i = m Σ_{j∈T} softmax_T(softmax_temp · q_i·k_j) v_j + Σ_{j∉T} a_j v_j

    With topk ≥ S this is full attention. The other options are ClusteredAttention's.
    """
