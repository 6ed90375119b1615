"""Improved clustered attention under a causal mask."""

from ._approximate import TopKeyClustering


class ImprovedClusteredCausalAttention(TopKeyClustering, name="causal-improved-clustered", bits=63):
    """Softmax over those of the cluster's `topk` best keys that have j ≤ i; 0 if there is none.

    This is not strictly causal, and warns so once: later tokens help to choose the clusters and
    their top keys. The options are ImprovedClusteredAttention's.
    """

    always_causal = True
