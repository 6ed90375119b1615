"""Rope scaling, special tokens and generation settings: in, through our format, and back."""

import json
import pickle

import pytest
import torch
from models.helpers import VOCABULARY
from models.test_foreign_files import contents
from models.test_pretrained import HYBRID, TOKENS, edit, published
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig

from fast_transformers.models import LanguageModel

ORIGINAL = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 24}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NULLS = dict.fromkeys(["attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"])
SPELLINGS = {
    "none": {"rope_scaling": None, "partial_rotary_factor": None},
    "old linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "both types": {"rope_scaling": YARN | {"rope_type": "linear"}},
    "both fields": {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 9.0}},
    "both bases": {"rope_parameters": YARN | {"rope_theta": 300.0}},
    "yarn's length outside": {"rope_scaling": {"type": "yarn", "factor": 4.0}, ORIGINAL: 16},
    "llama3's length outside": {"rope_scaling": LLAMA3, ORIGINAL: 16},
    "two lengths": {"rope_parameters": YARN, ORIGINAL: 12},
    "no length": {"rope_scaling": LLAMA3},
    "null factor": {"rope_scaling": YARN | {"factor": None}, ORIGINAL: 12},
    "null truncate": {"rope_scaling": YARN | {"truncate": None}},
    "other nulls": {"rope_scaling": YARN | NULLS},
    "zeros": {"rope_scaling": YARN | {"beta_fast": 0, "beta_slow": 0, "mscale": 0, "truncate": 0}},
    "a gain": {"rope_scaling": YARN | {"attention_factor": 0.8, "factor": 0.5}},
}


def round_trip(folder):
    """transformers' model of the folder, ours, and theirs again after our format and an export."""
    ours = LanguageModel.from_pretrained(folder)
    ours.save_pretrained(folder / "ours")
    again = pickle.loads(pickle.dumps(LanguageModel.from_pretrained(folder / "ours")))
    again.save_pretrained(folder / "back", "transformers")
    theirs, back = map(AutoModelForCausalLM.from_pretrained, (folder, folder / "back"))
    return theirs, ours, back


@pytest.mark.parametrize(
    ("family", "spelling"),
    [("llama", x) for x in SPELLINGS] + [("qwen3_5_text", "none"), ("qwen3_5_text", "two lengths")],
)
@torch.no_grad()
def test_each_spelling_of_rope_scaling(tmp_path, family, spelling):
    sizes = HYBRID if family != "llama" else {}
    published(tmp_path, family, **sizes | {"head_dim": 16, "max_position_embeddings": 48})
    config = json.loads((tmp_path / "config.json").read_text()) | {"rope_theta": 50.0}
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | SPELLINGS[spelling]))
    (theirs, ours, back), tokens = round_trip(tmp_path), torch.randint(VOCABULARY, (1, 60))
    assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    assert_close(back(tokens).logits, theirs(tokens).logits, atol=1e-5, rtol=0)


def settings_of(model):
    found = model.generation_config.to_diff_dict()
    tokens = {name: x for name, x in model.config.to_dict().items() if name.endswith("_token_id")}
    return {name: x for name, x in found.items() if not name.startswith("_")}, tokens


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"bos_token_id": 5, "eos_token_id": 6, "pad_token_id": 8, "sep_token_id": 9}, None),
        ({"bos_token_id": None, "eos_token_id": [6], "pad_token_id": 0}, None),
        ({"do_sample": True, "top_k": 7, "max_length": 30}, None),  # As old checkpoints have it.
        ({"eos_token_id": 4, "top_k": 7}, {"eos_token_id": [5, 6, 999], "pad_token_id": 3}),
        (
            {"eos_token_id": 4},
            {"do_sample": True, "min_p": 0.1, "bad_words_ids": [[1, 2]], "a": {}},
        ),
        ({"eos_token_id": 4}, {}),
    ],
)
def test_special_tokens_and_settings_come_back(tmp_path, config, generation):
    published(tmp_path)
    edit(tmp_path / "config.json", **config)
    path = tmp_path / "generation_config.json"
    path.unlink() if generation is None else path.write_text(json.dumps(generation))
    theirs, ours, back = round_trip(tmp_path)
    assert settings_of(back) == settings_of(theirs)
    ends = torch.tensor(theirs.generation_config.eos_token_id or []).view(-1)
    assert list(ours.stop_tokens) == ends[ends < VOCABULARY].tolist()


def test_the_padding_token_is_not_trained(tmp_path):
    theirs, ours = published(tmp_path, pad_token_id=1), LanguageModel.from_pretrained(tmp_path)
    (ours(TOKENS) + theirs(TOKENS).logits).sum().backward()
    expected = theirs.get_input_embeddings().weight.grad
    assert_close(ours.embedding.weight.grad, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture
def model(tmp_path_factory):
    published(folder := tmp_path_factory.mktemp("published"))
    edit(folder / "generation_config.json", do_sample=True, top_k=7)
    return LanguageModel.from_pretrained(folder)


def test_an_export_has_the_changes_and_nothing_of_an_earlier_one(model, tmp_path):
    model.save_pretrained(tmp_path, "transformers")
    model.stop_tokens, model.generation_config["top_k"] = (8, 9), 3
    model.save_pretrained(tmp_path, "transformers")
    found = GenerationConfig.from_pretrained(tmp_path)
    assert (found.eos_token_id, found.top_k, found.bos_token_id) == ([8, 9], 3, 1)
    model.generation_config = None
    model.save_pretrained(tmp_path, "transformers")
    again = LanguageModel.from_pretrained(tmp_path)
    assert again.stop_tokens == (8, 9) and "top_k" not in again.generation_config


def test_settings_that_somebody_else_wrote_stay(model, tmp_path):
    model.save_pretrained(tmp_path, "transformers")
    edit(tmp_path / "generation_config.json", top_k=5)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"generation_config\.json has other settings"):
        model.save_pretrained(tmp_path, "transformers")
    assert contents(tmp_path) == before
    LanguageModel.from_pretrained(tmp_path).save_pretrained(tmp_path, "transformers")
    assert GenerationConfig.from_pretrained(tmp_path).top_k == 5
