"""DistilBERT (Sanh et al. 2019)."""

from .links import attention
from .part import Part

ENCODER = Part(
    "distilbert.DistilBertModel",
    fields={
        "width": "dim",
        "depth": "n_layers",
        "heads": "n_heads",
        "vocabulary": "vocab_size",
        "learned_positions": "max_position_embeddings",
        "hidden": "hidden_dim",
        "activation": "activation",
        "input_dropout": "dropout",
        "weight_dropout": "attention_dropout",
        "network_dropout": "dropout",
    },
    fixed={"first_norm": True, "eps": 1e-12},
    harmless="sinusoidal_pos_embds qa_dropout seq_classif_dropout",
    modules={
        "embedding.tokens": "embeddings.word_embeddings",
        "embedding.positions": "embeddings.position_embeddings",
        "embedding.norm": "embeddings.LayerNorm",
    },
    layers="transformer.layer",
    layer_modules={
        **attention("attention", "attention", "q_lin k_lin v_lin out_lin"),
        "norm1": "sa_layer_norm",
        "feed_forward.up": "ffn.lin1",
        "feed_forward.down": "ffn.lin2",
        "norm2": "output_layer_norm",
    },
)
