import json

import huggingface_hub
import pytest
import torch
import transformers
from models.helpers import PROMPTS, VOCABULARY, greedy
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from fast_transformers.models import LanguageModel

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"rms_norm_eps": 1e-3, "rope_theta": 50.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
TOKENS = torch.tensor([PROMPTS[0]])


def randomized(model):
    """Biases start as zeros and norms as ones, which would hide a mix-up."""
    for x in model.parameters():
        x.data += 0.2 * torch.randn_like(x)
    return model.eval()


def published(folder, family="llama", shard_size="1GB", **fields):
    config = transformers.AutoConfig.for_model(family, **SIZES | fields)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def left_padded(prompts):
    padded = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
    return padded, padded >= 0


@torch.no_grad()
def assert_same_logits(ours, theirs, prompts):
    padded, real = left_padded(prompts)
    for prompt, row, kept in zip(prompts, ours(padded, real), real, strict=True):
        expected = theirs(torch.tensor([prompt])).logits.float()
        assert_close(ours(torch.tensor([prompt])), expected, atol=1e-4, rtol=0)
        assert_close(row[kept], expected[0], atol=1e-4, rtol=0)


def assert_same_tokens(ours, theirs, prompts, count):
    padded, real = left_padded(prompts)
    theirs.generation_config.eos_token_id = None
    texts = theirs.generate(padded * real, attention_mask=real.long(), max_new_tokens=count)
    expected = texts[:, padded.shape[1] :].tolist()
    assert ours.generate(prompts, count) == expected
    assert ours.generate(prompts[:1], count) == expected[:1]


@pytest.mark.parametrize("count", [10, pytest.param(64, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 6}),
        ("llama", {"mlp_bias": True, "num_key_value_heads": None, "shard_size": "8KB"}),
        ("qwen2", WINDOW),
        ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),  # It is not switched on.
        ("qwen3", {"head_dim": 12, "attention_bias": True, **WINDOW}),
        ("qwen3_5_text", HYBRID),
        ("qwen3_5_text", HYBRID | {"attention_bias": True, "linear_num_value_heads": 2}),
    ],
)
def test_random_models_match_transformers(tmp_path, family, fields, count):
    theirs = published(tmp_path, family, **fields)
    ours = LanguageModel.from_pretrained(tmp_path)
    assert not ours.training
    assert_same_logits(ours, theirs, PROMPTS)
    assert_same_tokens(ours, theirs, PROMPTS, count)
    for logits in ours.train()(TOKENS), theirs(TOKENS).logits:
        logits.square().mean().backward()
    assert all(x.grad is not None for x in ours.parameters())
    expected = theirs.get_input_embeddings().weight.grad
    assert_close(ours.embedding.weight.grad, expected, atol=1e-5, rtol=1e-3)
    ours.save_pretrained(tmp_path / "ours")
    assert torch.equal(
        LanguageModel.from_pretrained(tmp_path / "ours")(TOKENS), ours.eval()(TOKENS)
    )


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(
        text_config=SIZES | HYBRID, vision_config=vision, tie_word_embeddings=True
    )
    theirs = randomized(transformers.Qwen3_5ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    ours = LanguageModel.from_pretrained(str(tmp_path))
    assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


def test_bfloat16(tmp_path):
    theirs = published(tmp_path, "qwen3_5_text", **HYBRID)
    ours, exact = LanguageModel.from_pretrained(tmp_path, torch.bfloat16), theirs(TOKENS).logits
    assert {x.dtype for x in ours.parameters()} == {torch.bfloat16}
    their_error = (theirs.bfloat16()(TOKENS).logits - exact).norm()
    assert (ours(TOKENS) - exact).norm() < 2 * their_error
    assert ours.generate(PROMPTS[:1], 3) == [greedy(ours, PROMPTS[0], 3)]


def test_older_spellings_stop_tokens_and_a_head_of_its_own(tmp_path):
    theirs = published(tmp_path, eos_token_id=4)
    old = {"rope_parameters": None, "rope_scaling": None, "rope_theta": 50}
    edit(tmp_path / "config.json", tie_word_embeddings=True, **old)
    edit(tmp_path / "generation_config.json", eos_token_id=[5, 6])
    ours = LanguageModel.from_pretrained(tmp_path)
    assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)
    assert ours.stop_tokens == (5, 6)
    (tmp_path / "generation_config.json").unlink()
    assert LanguageModel.from_pretrained(tmp_path).stop_tokens == (4,)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma2"}, "model_type in the config is 'gemma2'"),
        ({"hidden_act": "mish"}, "hidden_act in the config is 'mish'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.* is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": -2.0}}, "factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "llama3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "qwen3_5", "text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_is_refused_by_name_before_any_weight_is_read(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **fields}))
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.weight", None, "lm_head.weight is missing"),
        ("model.norm.bias", torch.ones(32), "has norm.bias, for which config.json has no place"),
        ("model.norm.weight", torch.ones(1), r"is \(1,\), but config.json calls for \(32,\)"),
        ("model.norm.weight", torch.ones(32, dtype=torch.int8), "quantize=True"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, name, value, message):
    published(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = load_file(path) | {name: value}
    save_file({key: x.clone() for key, x in weights.items() if x is not None}, path)
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_pretrained(tmp_path)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    def download(name, file, revision):
        if (name, revision) != ("some/model", "v2") or not (tmp_path / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("not there")
        return str(tmp_path / file)

    theirs = published(tmp_path, shard_size="8KB")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ours = LanguageModel.from_pretrained("some/model", revision="v2")
    assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)
    with pytest.raises(FileNotFoundError, match="other is not a folder, and the hub gave no such"):
        LanguageModel.from_pretrained("other")
    min(tmp_path.glob("model-*")).unlink()
    with pytest.raises(FileNotFoundError, match="lists model-00001"):
        LanguageModel.from_pretrained(tmp_path)


@pytest.mark.pretrained
def test_smollm2_matches_transformers(use_own_products):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = ["Once upon a time, in a village by the sea, there", "Gravity is", "def fibonacci(n):"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    ours = LanguageModel.from_pretrained(name)
    assert ours.head.weight is ours.embedding.weight and ours.stop_tokens == (2,)
    assert_same_tokens(ours, theirs, prompts, 64)
    # In float32, transformers' own rounding takes up to 9e-5 of the 1e-4.
    use_own_products()
    assert_same_logits(ours, theirs.double(), prompts)
