"""The Vision Transformer (Dosovitskiy et al. 2021). Its own module embeds the patches."""

from typing import Any

from torch import Tensor

from .links import attention
from .part import Part


def _patches(model: Any, pixels: Tensor, **options: Any) -> Any:
    dtype = model.embeddings.patch_embeddings.projection.weight.dtype
    return model.embeddings(pixels.to(dtype), **options)


ENCODER = Part(
    "vit.ViTModel",
    fields={
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "head_width": "head_dim",
        "hidden": "intermediate_size",
        "activation": "hidden_act",
        "eps": "layer_norm_eps",
        "weight_dropout": "attention_probs_dropout_prob",
        "attention_dropout": "hidden_dropout_prob",
        "network_dropout": "hidden_dropout_prob",
    },
    fixed={"norm_first": True},
    harmless="""image_size patch_size num_channels qkv_bias encoder_stride pooler_output_size
        pooler_act""",
    modules={"stack.norm": "layernorm"},
    layers="layers",
    layer_modules={
        "norm1": "layernorm_before",
        **attention("attention", "attention", "q_proj k_proj v_proj o_proj"),
        "norm2": "layernorm_after",
        "feed_forward.up": "mlp.fc1",
        "feed_forward.down": "mlp.fc2",
    },
    output="BaseModelOutputWithPooling",
    pooler="pooler",
    embed=_patches,
    ignores=("positions",),
)
