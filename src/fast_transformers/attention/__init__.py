"""AttentionLayer, which owns the projections, and the inner attentions that it can hold."""

from ..attention_registry import AttentionRegistry
from ..attention_registry._derive import register_class
from .aft_attention import AFTFullAttention, AFTSimpleAttention
from .attention_layer import AttentionLayer
from .causal_linear_attention import CausalLinearAttention
from .clustered_attention import ClusteredAttention
from .conditional_full_attention import ConditionalFullAttention
from .delta_attention import DeltaAttention
from .exact_topk_attention import ExactTopKAttention
from .full_attention import FullAttention
from .gated_linear_attention import GatedLinearAttention
from .improved_clustered_attention import ImprovedClusteredAttention
from .improved_clustered_causal_attention import ImprovedClusteredCausalAttention
from .linear_attention import LinearAttention
from .local_attention import LocalAttention
from .reformer_attention import ReformerAttention
from .retention_attention import RetentionAttention

__all__ = [
    "AFTFullAttention",
    "AFTSimpleAttention",
    "AttentionLayer",
    "CausalLinearAttention",
    "ClusteredAttention",
    "ConditionalFullAttention",
    "DeltaAttention",
    "ExactTopKAttention",
    "FullAttention",
    "GatedLinearAttention",
    "ImprovedClusteredAttention",
    "ImprovedClusteredCausalAttention",
    "LinearAttention",
    "LocalAttention",
    "ReformerAttention",
    "RetentionAttention",
]

register_class(AttentionRegistry, "full", FullAttention)
register_class(AttentionRegistry, "local", LocalAttention)
register_class(AttentionRegistry, "linear", LinearAttention)
register_class(AttentionRegistry, "causal-linear", CausalLinearAttention)
register_class(AttentionRegistry, "conditional-full", ConditionalFullAttention)
register_class(AttentionRegistry, "retention", RetentionAttention)
register_class(AttentionRegistry, "gated-linear", GatedLinearAttention)
register_class(AttentionRegistry, "delta", DeltaAttention)
register_class(AttentionRegistry, "exact-topk", ExactTopKAttention)
register_class(AttentionRegistry, "clustered", ClusteredAttention, bits=63)
register_class(AttentionRegistry, "improved-clustered", ImprovedClusteredAttention, bits=63)
register_class(
    AttentionRegistry, "causal-improved-clustered", ImprovedClusteredCausalAttention, bits=63
)
register_class(AttentionRegistry, "reformer", ReformerAttention, bits=63)
register_class(AttentionRegistry, "aft-full", AFTFullAttention)
register_class(AttentionRegistry, "aft-simple", AFTSimpleAttention)
