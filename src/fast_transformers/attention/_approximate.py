"""What the approximate attentions share: the clustering step, and a warning."""

import warnings

from torch import Tensor, nn

from .._masks.lengths import padding_and_bias
from .._masks.objects import MaskLike
from .._masks.resolving import Biases, Masks, allows_everything
from .._support.options import whole_number
from .._support.torch_internals.tracing import is_eager
from .._support.values import MaskError, require
from ..events import EventDispatcher
from ..functional.clustered import Clusters, cluster_queries, top_clustered_attention
from ..functional.selection import WORD_BITS
from .base import SoftmaxAttention


class ClusteredMaskError(MaskError, AssertionError):
    """An attention mask that a clustered type cannot apply. Programs catch an AssertionError."""


def warn_of_leak(attention: nn.Module, cause: str) -> None:
    """Say, once for each module, that a causal mask does not make it causal."""
    if is_eager() and not attention.__dict__.get("_warned_of_leak"):
        attention.__dict__["_warned_of_leak"] = True
        warnings.warn(
            f"{type(attention).__name__} is not strictly causal: future values get no weight, but "
            f"{cause}. For autoregressive models use full, local or causal-linear attention.",
            stacklevel=2,
        )


class QueryClustering(SoftmaxAttention):
    """The options and the first step of the clustered family."""

    can_be_causal = False
    grouped_heads = True
    _biases: Biases = "key"

    def __init__(
        self,
        clusters: int,
        iterations: int = 10,
        bits: int = 32,
        hash_bias: bool = True,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(softmax_temp, attention_dropout, event_dispatcher)
        self.clusters = whole_number("clusters", clusters)
        self.iterations = whole_number("iterations", iterations)
        self.bits = whole_number("bits", bits)
        self.hash_bias = hash_bias
        if self.bits > WORD_BITS:
            raise ValueError(f"bits is {bits}, but a hash holds at most {WORD_BITS}.")

    def _masks(
        self, queries: Tensor, keys: Tensor, attn_mask: MaskLike, key_lengths: MaskLike
    ) -> Masks:
        """The real keys and their bias, once attn_mask has proved to be one that can be applied."""
        if self.always_causal:
            return super()._masks(queries, keys, attn_mask, key_lengths)
        require(
            allows_everything(attn_mask, self),
            f"attn_mask is not all True, but the queries of a cluster must see the same keys "
            f"in {type(self).__name__}. Pass None. For padding, use length_mask.",
            ClusteredMaskError,
        )
        return super()._masks(queries, keys, None, key_lengths)

    def _cluster(self, queries: Tensor, query_lengths: MaskLike) -> Clusters:
        return cluster_queries(
            queries,
            padding_and_bias(query_lengths, queries, "query_lengths")[0],
            clusters=self.clusters,
            iterations=self.iterations,
            bits=self.bits,
            hash_bias=self.hash_bias,
        )


class TopKeyClustering(QueryClustering):
    """Clustering, then each query's own softmax over the `topk` best keys of its cluster."""

    def __init__(
        self,
        clusters: int,
        iterations: int = 10,
        bits: int = 32,
        hash_bias: bool = True,
        topk: int = 32,
        softmax_temp: float | None = None,
        attention_dropout: float = 0.1,
        event_dispatcher: str | EventDispatcher = "",
    ) -> None:
        super().__init__(
            clusters, iterations, bits, hash_bias, softmax_temp, attention_dropout, event_dispatcher
        )
        self.topk = whole_number("topk", topk)

    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: MaskLike = None,
        query_lengths: MaskLike = None,
        key_lengths: MaskLike = None,
    ) -> Tensor:
        """Queries (N, L, H, E), keys (N, S, H, E) and values (N, S, H, D) give (N, L, H, D)."""
        queries, keys, values = self._inputs(queries, keys, values, query_lengths)
        masks = self._masks(queries, keys, attn_mask, key_lengths)
        if self.always_causal:
            warn_of_leak(self, "clusters and top keys are chosen from the whole sequence")
        return top_clustered_attention(
            queries,
            keys,
            values,
            self._cluster(queries, query_lengths),
            topk=self.topk,
            causal=self.always_causal,
            key_mask=masks.key_mask,
            bias=masks.mask,
            scale=self._temperature(queries),
            dropout=self._dropout_rate,
        )
