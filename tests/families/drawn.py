"""Small random models of each family, drawn over the fields that its file implements."""

import random

import torch
import transformers
from transformers import AutoConfig

VOCABULARY, POSITIONS, LENGTH, SOURCE_LENGTH = 61, 96, 11, 9
ACTIVATIONS = ["gelu", "relu", "silu", "gelu_new", "gelu_pytorch_tanh"]
FULL, SLIDING = "full_attention", "sliding_attention"


def _flags(rng, names):
    return {name: rng.random() < 0.5 for name in names.split()}


def _sizes(rng):
    heads = rng.choice([2, 4])
    return {
        "hidden_size": heads * rng.choice([8, 16]),
        "num_attention_heads": heads,
        "num_hidden_layers": rng.choice([2, 3]),
        "intermediate_size": rng.choice([48, 64]),
        "max_position_embeddings": POSITIONS,
    }


def _rope(rng):
    original = {"original_max_position_embeddings": 24}
    scalings = [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, **original},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | original,
    ]
    return rng.choice(scalings) | {"rope_theta": rng.choice([100.0, 10_000.0])}


def _layer_types(rng, sizes, other=SLIDING):
    more = rng.choices([FULL, other], k=sizes["num_hidden_layers"] - 2)
    return {"layer_types": rng.sample([FULL, other], 2) + more}


def _bert(rng):
    eps = rng.choice([1e-12, 1e-3])
    return _sizes(rng) | {"hidden_act": rng.choice(ACTIVATIONS), "layer_norm_eps": eps}


def _typed_bert(rng):
    return _bert(rng) | {"type_vocab_size": rng.choice([1, 2, 3])}


def _distilbert(rng):
    sizes = {"dim": 32, "n_heads": rng.choice([2, 4]), "n_layers": 2, "hidden_dim": 48}
    own = {"activation": rng.choice(ACTIVATIONS), "max_position_embeddings": POSITIONS}
    return sizes | own | _flags(rng, "sinusoidal_pos_embds")


def _modernbert(rng):
    sizes = _sizes(rng)
    own = {
        "hidden_activation": rng.choice(["gelu", "silu"]),
        "local_attention": rng.choice([4, 7]),
        "norm_eps": rng.choice([1e-5, 1e-2]),
        "rope_parameters": {FULL: _rope(rng), SLIDING: _rope(rng)},
        "cls_token_id": 3,
        "sep_token_id": 4,
    }
    return sizes | own | _layer_types(rng, sizes) | _flags(rng, "norm_bias attention_bias mlp_bias")


def _vit(rng):
    return _bert(rng) | {"image_size": 12, "patch_size": 4} | _flags(rng, "qkv_bias")


def _t5(rng):
    return _flags(rng, "tie_word_embeddings") | {
        "d_model": 32,
        "d_kv": rng.choice([8, 12]),
        "d_ff": 48,
        "num_layers": 2,
        "num_decoder_layers": rng.choice([1, 3]),
        "num_heads": rng.choice([2, 3]),
        "relative_attention_num_buckets": rng.choice([8, 9]),
        "relative_attention_max_distance": rng.choice([7, 20]),
        "layer_norm_epsilon": rng.choice([1e-6, 1e-2]),
        "feed_forward_proj": rng.choice(["relu", "gelu", "gated-gelu", "gated-silu"]),
        "decoder_start_token_id": 1,
    }


def _two_stacks(rng):
    fields = {"d_model": 32, "activation_function": rng.choice(ACTIVATIONS)}
    for side in "encoder", "decoder":
        fields[f"{side}_layers"] = rng.choice([1, 2])
        fields[f"{side}_attention_heads"] = rng.choice([2, 4])
        fields[f"{side}_ffn_dim"] = rng.choice([48, 64])
    return fields | _flags(rng, "scale_embedding") | {"decoder_start_token_id": 3}


def _bart(rng):
    return _two_stacks(rng) | {"max_position_embeddings": POSITIONS, "forced_eos_token_id": None}


def _whisper(rng):
    own = {"num_mel_bins": 6, "max_source_positions": SOURCE_LENGTH, "begin_suppress_tokens": None}
    return _two_stacks(rng) | own | {"max_target_positions": POSITIONS}


def _decoder(rng, flags=""):
    sizes = _sizes(rng)
    own = {
        "num_key_value_heads": rng.choice([1, 2, sizes["num_attention_heads"]]),
        "head_dim": rng.choice([8, 16]),
        "rms_norm_eps": rng.choice([1e-6, 1e-2]),
        "rope_parameters": _rope(rng),
        "hidden_act": rng.choice(["silu", "silu", "gelu"]),
    }
    return sizes | own | _flags(rng, f"tie_word_embeddings {flags}")


def _qwen(rng, flags=""):
    fields = _decoder(rng, flags)
    window = {"use_sliding_window": True, "sliding_window": 5} | _layer_types(rng, fields)
    return fields | rng.choice([{}, window])


def _qwen3_5(rng):
    fields = _decoder(rng, "attention_bias") | {"hidden_act": "silu", "head_dim": 16}
    fields["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": rng.choice([2, 4])}
    widths = {"linear_key_head_dim": 8, "linear_value_head_dim": rng.choice([8, 12])}
    return fields | heads | widths | _layer_types(rng, fields, "linear_attention")


def _gpt2(rng):
    flags = "scale_attn_weights scale_attn_by_inverse_layer_idx tie_word_embeddings"
    return _flags(rng, flags) | {
        "n_embd": 32,
        "n_head": rng.choice([2, 4]),
        "n_layer": rng.choice([2, 3]),
        "n_inner": rng.choice([None, 48]),
        "n_positions": POSITIONS,
        "activation_function": rng.choice(ACTIVATIONS),
        "layer_norm_epsilon": rng.choice([1e-5, 1e-2]),
    }


def _gemma3(rng):
    fields = _decoder(rng, "attention_bias")
    del fields["hidden_act"]
    own = {
        "hidden_activation": rng.choice(["gelu_pytorch_tanh", "gelu_pytorch_tanh", "silu"]),
        "query_pre_attn_scalar": rng.choice([8, 20]),
        "sliding_window": rng.choice([3, 5]),
        "rope_parameters": {FULL: _rope(rng), SLIDING: _rope(rng)},
    }
    return fields | own | _layer_types(rng, fields)


#: For each model_type, the class with a head, and what draws its fields.
_ENCODERS = {
    "bert": ("BertForSequenceClassification", _typed_bert),
    "roberta": ("RobertaForMaskedLM", _typed_bert),
    "xlm-roberta": ("XLMRobertaForTokenClassification", _typed_bert),
    "distilbert": ("DistilBertForMaskedLM", _distilbert),
    "mpnet": ("MPNetForMaskedLM", _bert),
    "modernbert": ("ModernBertForMaskedLM", _modernbert),
    "vit": ("ViTForImageClassification", _vit),
}
_ENCODER_DECODERS = {
    "t5": ("T5ForConditionalGeneration", _t5),
    "bart": ("BartForConditionalGeneration", _bart),
    "marian": ("MarianMTModel", _bart),
    "whisper": ("WhisperForConditionalGeneration", _whisper),
}
_DECODERS = {
    "llama": ("LlamaForCausalLM", lambda rng: _decoder(rng, "attention_bias mlp_bias")),
    "qwen2": ("Qwen2ForCausalLM", _qwen),
    "qwen3": ("Qwen3ForCausalLM", lambda rng: _qwen(rng, "attention_bias")),
    "mistral": (
        "MistralForCausalLM",
        lambda rng: _decoder(rng) | {"sliding_window": rng.choice([None, 4, 6])},
    ),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
    "gemma3_text": ("Gemma3ForCausalLM", _gemma3),
}
_ALL = _ENCODERS | _ENCODER_DECODERS | _DECODERS
_ALL["qwen3_5_text"] = "Qwen3_5ForCausalLM", _qwen3_5

ENCODERS, ENCODER_DECODERS, DECODERS = list(_ENCODERS), list(_ENCODER_DECODERS), list(_DECODERS)
#: Those whose stacks can be borrowed. LanguageModel loads Qwen3.5 as well.
FAMILIES = [*ENCODERS, *ENCODER_DECODERS, *DECODERS]
LANGUAGE_MODELS = [*DECODERS, "qwen3_5_text"]


def draw(family, seed, side=None, **changes):
    """A model with its head in eval mode, and the keywords of a call with three texts.

    Two texts are padded on `side`: by default on the left for an odd seed, and else on the right.
    `changes` are further fields of the config.
    """
    rng = random.Random(f"{family} {seed}")
    name, draw_fields = _ALL[family]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **tokens | draw_fields(rng) | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(transformers, name)(config).eval()
        _scatter(model)
        return model, _inputs(family, config, side or ("left" if seed % 2 else "right"))


@torch.no_grad()
def _scatter(model):
    """As initialised, biases are zero and attention is nearly uniform, which would hide faults."""
    for name, x in model.named_parameters():
        if x.dim() == 1:
            x.add_(0.2 * torch.randn_like(x))
        else:
            x.normal_(std=1.0 if "relative_attention" in name else 0.15)


def _text(length, side):
    real = torch.arange(length) < torch.tensor([[length], [length - 4], [3]])
    real = real.flip(1) if side == "left" else real
    return torch.randint(3, VOCABULARY, real.shape).where(real, 1), real.long()


def _inputs(family, config, side):
    if family == "vit":
        return {"pixel_values": torch.randn(3, 3, 12, 12)}
    ids, mask = _text(SOURCE_LENGTH if family in ENCODER_DECODERS else LENGTH, side)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if family == "whisper":
        inputs = {"input_features": torch.randn(3, config.num_mel_bins, 2 * SOURCE_LENGTH)}
    if family in ENCODER_DECODERS:
        inputs["decoder_input_ids"], inputs["decoder_attention_mask"] = _text(LENGTH, side)
    if family == "bert":
        inputs["token_type_ids"] = torch.randint(config.type_vocab_size, ids.shape)
    return inputs
