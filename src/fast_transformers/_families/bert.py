"""BERT (Devlin et al. 2019)."""

from .links import attention
from .part import Part

ENCODER = Part(
    "bert.BertModel",
    fields={
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "vocabulary": "vocab_size",
        "learned_positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "hidden": "intermediate_size",
        "activation": "hidden_act",
        "eps": "layer_norm_eps",
        "input_dropout": "hidden_dropout_prob",
        "weight_dropout": "attention_probs_dropout_prob",
        "attention_dropout": "hidden_dropout_prob",
        "network_dropout": "hidden_dropout_prob",
    },
    fixed={"first_norm": True},
    only={"is_decoder": [False]},
    modules={
        "embedding.tokens": "embeddings.word_embeddings",
        "embedding.positions": "embeddings.position_embeddings",
        "embedding.types": "embeddings.token_type_embeddings",
        "embedding.norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
    },
    layers="encoder.layer",
    layer_modules={
        **attention("attention", "attention", "self.query self.key self.value output.dense"),
        "norm1": "attention.output.LayerNorm",
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "norm2": "output.LayerNorm",
    },
    output="BaseModelOutputWithPoolingAndCrossAttentions",
    pooler="pooler",
)
