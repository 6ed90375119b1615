"""MPNet (Song et al. 2020): RoBERTa without token types, and with T5's bias on the scores."""

from . import bert
from .links import BIAS, attention

ENCODER = bert.ENCODER.but(
    "mpnet.MPNetModel",
    fields={"token_types": None},
    fixed={"padding_id": 1, "buckets": 32},  # It uses these, whatever its config says.
    harmless="relative_attention_num_buckets",
    layer_modules={
        **attention("attention", "attention.attn", "q k v o"),
        "norm1": "attention.LayerNorm",
    },
    modules={BIAS: "encoder.relative_attention_bias"},
    output="BaseModelOutputWithPooling",
)
