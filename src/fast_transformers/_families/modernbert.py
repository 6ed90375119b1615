"""ModernBERT (Warner et al. 2024)."""

from .links import QKV
from .part import Part
from .plan import FULL, SLIDING

ENCODER = Part(
    "modernbert.ModernBertModel",
    fields={
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "trained_length": "max_position_embeddings",
        "vocabulary": "vocab_size",
        "attention_bias": "attention_bias",
        "layer_types": "layer_types",
        "window": "sliding_window",
        "rope": "rope_parameters",
        "hidden": "intermediate_size",
        "activation": "hidden_activation",
        "hidden_bias": "mlp_bias",
        "eps": "norm_eps",
        "norm_bias": "norm_bias",
        "input_dropout": "embedding_dropout",
        "weight_dropout": "attention_dropout",
        "attention_dropout": "attention_dropout",
        "hidden_dropout": "mlp_dropout",
    },
    fixed={"first_norm": True, "norm_first": True, "joins_gate": True, "rope_by_type": True},
    harmless="""local_attention initializer_cutoff_factor cls_token_id sep_token_id decoder_bias
        classifier_pooling classifier_bias classifier_activation deterministic_flash_attn
        sparse_prediction sparse_pred_ignore_index""",
    layer_types=(FULL, SLIDING),
    modules={
        "embedding.tokens": "embeddings.tok_embeddings",
        "embedding.norm": "embeddings.norm",
        "stack.norm": "final_norm",
    },
    layers="layers",
    layer_modules={
        "norm1": "attn_norm",
        QKV: "attn.Wqkv",
        "attention.out_projection": "attn.Wo",
        "norm2": "mlp_norm",
        "feed_forward.up": "mlp.Wi",
        "feed_forward.down": "mlp.Wo",
    },
)
