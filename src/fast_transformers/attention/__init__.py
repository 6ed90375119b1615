"""AttentionLayer, which owns the projections, and the inner attentions that it can hold."""

from .aft_attention import AFTFullAttention, AFTSimpleAttention
from .attention_layer import AttentionLayer
from .base import InnerAttention
from .block_sparse_attention import BlockSparseAttention
from .causal_linear_attention import CausalLinearAttention
from .clustered_attention import ClusteredAttention
from .conditional_full_attention import ConditionalFullAttention
from .context import Context
from .delta_attention import DeltaAttention
from .exact_topk_attention import ExactTopKAttention
from .full_attention import FullAttention
from .gated_deltanet_attention import GatedDeltaNetAttention
from .gated_full_attention import GatedFullAttention
from .gated_linear_attention import GatedLinearAttention
from .gla_attention import GLAAttention
from .improved_clustered_attention import ImprovedClusteredAttention
from .improved_clustered_causal_attention import ImprovedClusteredCausalAttention
from .kda_attention import KDAAttention
from .linear_attention import LinearAttention
from .local_attention import LocalAttention
from .mamba2_attention import Mamba2Attention
from .reformer_attention import ReformerAttention
from .retention_attention import RetentionAttention

__all__ = [
    "AFTFullAttention",
    "AFTSimpleAttention",
    "AttentionLayer",
    "BlockSparseAttention",
    "CausalLinearAttention",
    "ClusteredAttention",
    "ConditionalFullAttention",
    "Context",
    "DeltaAttention",
    "ExactTopKAttention",
    "FullAttention",
    "GLAAttention",
    "GatedDeltaNetAttention",
    "GatedFullAttention",
    "GatedLinearAttention",
    "ImprovedClusteredAttention",
    "ImprovedClusteredCausalAttention",
    "InnerAttention",
    "KDAAttention",
    "LinearAttention",
    "LocalAttention",
    "Mamba2Attention",
    "ReformerAttention",
    "RetentionAttention",
]
