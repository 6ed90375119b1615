"""Tiny random models of transformers, and inputs for them."""

import copy

import torch
import transformers

from fast_transformers.integrations.huggingface import use_attention

VOCABULARY = 50
CAUSAL = {
    "full": {},
    "local": {"local_context": 6},
    "causal-linear": {},
    "retention": {},
    "aft-simple": {},
    "exact-topk": {"topk": 3},
    "conditional-full:local": {"length_limit": 0, "local_context": 6},
}
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # Large enough for attention to matter.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
_DELTA = _GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_CAPPED = {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
_BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_KIMI = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
_KIMI |= {"intermediate_size": 32, "num_key_value_heads": 4, "kv_lora_rank": 8}
_KIMI |= {"linear_head_dim": 8, "linear_num_heads": 2}
_MODELS = {
    "llama": ("LlamaForCausalLM", _GROUPED),
    "gpt2": ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 4}),
    "gemma2": ("Gemma2ForCausalLM", _GROUPED | _CAPPED),
    "gpt_oss": ("GptOssForCausalLM", _GROUPED | {"sliding_window": 4, "num_local_experts": 4}),
    "bert": ("BertForMaskedLM", {"intermediate_size": 32}),
    "modernbert": ("ModernBertForMaskedLM", {"intermediate_size": 32, "local_attention": 4}),
    "t5": ("T5ForConditionalGeneration", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2}),
    "bart": ("BartModel", {"encoder_ffn_dim": 32, "decoder_layers": 1, "init_std": 0.2}),
    "bloom": ("BloomForCausalLM", {}),
    "qwen3_5": ("Qwen3_5ForCausalLM", _DELTA),
    "qwen3_next": ("Qwen3NextForCausalLM", _DELTA | _EXPERTS),
    "olmo_hybrid": ("OlmoHybridForCausalLM", _DELTA),
    "recurrent_gemma": ("RecurrentGemmaForCausalLM", _GROUPED | {"num_hidden_layers": 3}),
    "mpnet": ("MPNetForMaskedLM", {"intermediate_size": 32}),
    "mamba2": (
        "Mamba2ForCausalLM",
        {"num_heads": 8, "head_dim": 8, "state_size": 4, "n_groups": 2},
    ),
    "jamba": ("JambaForCausalLM", _GROUPED | _JAMBA),
    "bamba": ("BambaForCausalLM", _GROUPED | _BAMBA),
    "kimi_linear": ("KimiLinearForCausalLM", _KIMI),
    "mamba": ("MambaForCausalLM", {"state_size": 4}),
    "lfm2": ("Lfm2ForCausalLM", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
}


def build(family, **changes):
    name, sizes = _MODELS[family]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**_COMMON | sizes | changes)).eval()
    for name, parameter in model.named_parameters():
        # As initialised, a delta layer forgets within a token or two, which would hide its state.
        if name.endswith("A_log"):
            parameter.data -= 5
    return model


def switched(model, name="full", **options):
    return use_attention(copy.deepcopy(model), name, **options)


def batch(padding=None, length=10):
    """Two rows. The second has three padded tokens on the "left" or "right"."""
    mask = torch.ones(2, length, dtype=torch.int64)
    if padding:
        mask[1, slice(0, 3) if padding == "left" else slice(-3, None)] = 0
    return {"input_ids": torch.randint(1, VOCABULARY, (2, length)) * mask, "attention_mask": mask}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same_logits(ours, theirs, inputs):
    real = inputs["attention_mask"].bool()
    assert_close(ours(**inputs).logits[real], theirs(**inputs).logits[real])


def generate(model, inputs, **options):
    """The tokens, and the logits of every step."""
    result = model.generate(
        **inputs,
        max_new_tokens=5,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return result.sequences, result.logits


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}
