"""Saving replaces nobody's files, and a checkpoint loads as in transformers or is refused."""

import json
import re

import pytest
import torch
import transformers
from model_helpers import PAPER_TYPES
from models.helpers import small_model
from torch.testing import assert_close

from fast_transformers.models import LanguageModel

TOKENS = torch.tensor([[1, 5, 2, 7]])


def llama(folder, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def assert_loads_as_in_transformers(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(LanguageModel.from_pretrained(folder)(TOKENS), theirs(TOKENS).logits)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"learning_rate": 0.1}'),
        ("config.json", "[1, 2"),
        ("model.safetensors", "theirs"),
        ("model.safetensors.index.json", "{}"),
        ("pytorch_model.bin", "theirs"),
        ("adapter_config.json", "{}"),
    ],
)
def test_a_file_of_another_program_stays(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=re.escape(name)):
        small_model("full").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_the_folder_that_the_model_came_from_stays(tmp_path):
    llama(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError):
        LanguageModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_our_own_checkpoint_is_replaced_beside_a_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    small_model("full").save_pretrained(tmp_path)
    (newer := small_model("delta")).save_pretrained(tmp_path)
    assert torch.equal(LanguageModel.from_pretrained(tmp_path)(TOKENS), newer(TOKENS))


def test_the_config_names_nothing_private(tmp_path):
    small_model(list(PAPER_TYPES), n_layers=4).save_pretrained(tmp_path)
    text = (tmp_path / "config.json").read_text()
    assert not re.search(r'["\.]_|ShortConvolution|changes', text)


def test_weights_that_the_config_names(tmp_path):
    llama(tmp_path), llama(tmp_path / "newer")
    (tmp_path / "newer/model.safetensors").rename(tmp_path / "tuned.safetensors")
    edit(tmp_path / "config.json", lambda x: x | {"transformers_weights": "tuned.safetensors"})
    assert_loads_as_in_transformers(tmp_path)
    for name in "missing.safetensors", "weights.bin", "../tuned.safetensors":
        edit(tmp_path / "config.json", lambda x, name=name: x | {"transformers_weights": name})
        with pytest.raises(FileNotFoundError, match="transformers_weights"):
            LanguageModel.from_pretrained(tmp_path)


def test_shards_in_a_subfolder(tmp_path):
    llama(tmp_path, max_shard_size=1000)
    (tmp_path / "shards").mkdir()
    for shard in tmp_path.glob("model-*"):
        shard.rename(tmp_path / "shards" / shard.name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"shards/model-0'))
    assert_loads_as_in_transformers(tmp_path)


def test_an_adapter_and_another_config_are_refused_by_name(tmp_path):
    llama(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        LanguageModel.from_pretrained(tmp_path)
    edit(tmp_path / "config.json", lambda x: x | {"configuration_files": ["config.4.0.0.json"]})
    with pytest.raises(ValueError, match="configuration_files"):
        LanguageModel.from_pretrained(tmp_path)
