"""T5 (Raffel et al. 2020), and Flan-T5 with its gates. One class is both of its stacks."""

from .links import BIAS, Table, Their, attention
from .part import Part

_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"
_MODULES: Table = {"embedding.tokens": "embed_tokens", "stack.norm": "final_layer_norm"}
_DROPOUTS = "input", "weight", "attention", "hidden", "network", "last"


def _network(norm: str, theirs: str) -> Table:
    return {
        norm: f"{theirs}.layer_norm",
        "feed_forward.gate": f"{theirs}.DenseReluDense.wi_0",
        "feed_forward.up": Their(f"{theirs}.DenseReluDense.wi", f"{theirs}.DenseReluDense.wi_1"),
        "feed_forward.down": f"{theirs}.DenseReluDense.wo",
    }


ENCODER = Part(
    "t5.T5Stack",
    applies=lambda stack: not stack.is_decoder,
    fields={
        "width": "d_model",
        "depth": "num_layers",
        "heads": "num_heads",
        "vocabulary": "vocab_size",
        "head_width": "d_kv",
        "buckets": "relative_attention_num_buckets",
        "bucket_reach": "relative_attention_max_distance",
        "hidden": "d_ff",
        "activation": "dense_act_fn",
        "gated": "is_gated_act",
        "eps": "layer_norm_epsilon",
        **{f"{place}_dropout": "dropout_rate" for place in _DROPOUTS},
    },
    fixed={
        "is_scaled": False,
        "attention_bias": False,
        "hidden_bias": False,
        "norm": "rms",
        "norm_first": True,
    },
    harmless="num_decoder_layers initializer_factor feed_forward_proj",
    only={"is_decoder": [False]},
    modules=_MODULES | {BIAS: _BIAS},
    layers="block",
    layer_modules={
        "norm1": "layer.0.layer_norm",
        **attention("attention", "layer.0.SelfAttention", "q k v o"),
        **_network("norm2", "layer.1"),
    },
    output="BaseModelOutputWithPastAndCrossAttentions",
    ignores=("positions",),
    clamps_float16=True,
)

DECODER = ENCODER.but(
    "t5.T5Stack",
    applies=lambda stack: stack.is_decoder,
    fixed={"causal": True, "cross": True},
    only={"is_decoder": [True]},
    modules={BIAS.replace(".attention.", ".self_attention."): _BIAS},
    layer_modules={
        **attention("self_attention", "layer.0.SelfAttention", "q k v o"),
        "norm2": "layer.1.layer_norm",
        **attention("cross_attention", "layer.1.EncDecAttention", "q k v o"),
        **_network("norm3", "layer.2"),
    },
)
