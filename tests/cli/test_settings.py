"""The commands start from a checkpoint's generation config."""

import io
import json
import sys

import pytest
import torch
from models.test_pretrained import edit, published
from transformers import GenerationConfig

from fast_transformers.cli import _settings
from fast_transformers.models import LanguageModel

SAMPLES = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}
DRAWS = {name: x for name, x in SAMPLES.items() if name != "do_sample"}


@pytest.fixture
def configure(tmp_path, capsys):
    published(tmp_path, vocab_size=256)
    capsys.readouterr()  # Its progress bar.
    return lambda x: (tmp_path / "generation_config.json").write_text(json.dumps(x))


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({}, "", {}),
        ({}, "--min-p 0.2", {"temperature": 1, "min_p": 0.2}),
        (SAMPLES, "", DRAWS),
        (SAMPLES, "--top-k 0 --top-p 0.5", DRAWS | {"top_k": None, "top_p": 0.5}),
        (SAMPLES | {"typical_p": 0.5}, "--temperature 0", {}),
        (SAMPLES | {"num_beams": 4}, "--no-generation-config", {}),
        ({"do_sample": True, "top_p": None}, "", {"temperature": 1, "top_k": 50}),
        (DRAWS, "", {}),
        (DRAWS, "--temperature 2", DRAWS | {"temperature": 2}),
        ({"repetition_penalty": 1.2}, "", {"repetition_penalty": 1.2}),
        ({"repetition_penalty": 1.2}, "--repetition-penalty 1", {"repetition_penalty": 1}),
        ({"max_new_tokens": 9, "max_length": 5}, "", {"max_new_tokens": 9}),
        ({"max_length": 9}, "", {"max_new_tokens": 6}),
        ({"max_length": 2}, "--max-new-tokens 4", {"max_new_tokens": 4}),
        ({"num_beams": 1, "suppress_tokens": [], "length_penalty": 2.0, "mine": 3}, "", {}),
    ],
)
def test_flags_override_the_config(
    command, tmp_path, configure, answering, config, flags, expected
):
    configure(config)
    asked = answering(b"ok")
    command("generate", tmp_path, "abc", *flags.split())
    usual = dict.fromkeys([*DRAWS, "repetition_penalty"]) | {
        "temperature": 0,
        "max_new_tokens": 256,
    }
    assert {name: asked[name] for name in usual} == usual | expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_beams": 4, "no_repeat_ngram_size": 2}, "num_beams, no_repeat_ngram_size"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id"),
        (SAMPLES | {"typical_p": 0.5}, "typical_p"),
        ({"max_length": 3}, "max_length"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"do_sample": "no"}, "do_sample is 'no'"),
        (SAMPLES | {"temperature": "hot"}, "temperature is 'hot'"),
        ({"repetition_penalty": -1}, "repetition_penalty is -1"),
    ],
)
def test_what_cannot_be_applied_is_refused(refusal, tmp_path, configure, config, cause):
    configure(config)
    assert cause in refusal("generate", tmp_path, "abc")


def test_each_setting_of_transformers_is_applied_refused_or_known_to_leave_the_text_alone():
    applied = {*SAMPLES, "repetition_penalty", "max_new_tokens", "max_length", "eos_token_id"}
    for_beams = {"early_stopping", "length_penalty", "diversity_penalty", "low_memory"}
    idle = {"bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"}
    idle |= {"renormalize_logits", "remove_invalid_values", "return_dict_in_generate"}
    for_speed = "cache compile assistant lookup lookbehind matching mtp specul batching prefill"
    left = GenerationConfig().to_dict().keys() - applied - for_beams - idle
    left = {x for x in left if not any(word in x for word in for_speed.split())}
    left = {x for x in left if not x.startswith(("_", "output_"))}
    assert left == {*_settings.LACKING, *_settings.LACKING_IN_DRAWS}


@pytest.mark.parametrize("name", ["generate", "chat"])
@pytest.mark.parametrize("resaved", [False, True])
def test_the_answer_is_that_of_transformers(
    command, tmp_path, tokenizer, monkeypatch, name, resaved
):
    theirs = published(folder := tmp_path / "theirs", vocab_size=256, eos_token_id=None)
    settings = {"repetition_penalty": 1.5, "max_new_tokens": 30}
    edit(folder / "generation_config.json", **settings)
    if resaved:
        LanguageModel.from_pretrained(folder).save_pretrained(folder := tmp_path / "ours")
    tokenizer.eos_token = None
    tokenizer.save_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode("user:Hi;answer:")])
    expected = tokenizer.decode(theirs.generate(prompt, **settings)[0, -30:])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert command(name, folder, *["Hi"] * (name == "generate")) == expected + "\n"
