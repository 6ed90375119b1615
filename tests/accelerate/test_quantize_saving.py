"""Whatever is saved of an int8 model can be loaded, and takes the memory that it should."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from int8_helpers import error, int8_layers
from integrations.huggingface.tiny import build
from torch import nn

from fast_transformers import quantize
from fast_transformers._accelerate.routes.route import stacked
from fast_transformers.models import LanguageModel


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@torch.no_grad()
def logits(model):
    tokens = torch.arange(1, 13).view(2, 6)
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **decoder)[0]


def assert_comes_back(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, notes = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    assert int8_layers(loaded) == int8_layers(model)
    assert error(logits(loaded), logits(model)) < 1e-5
    return loaded


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "t5", "mamba", "qwen3_next"])
def test_transformers_loads_it_in_int8_and_accelerated(tmp_path, family):
    quantize(model := build(family))
    loaded = assert_comes_back(model, tmp_path, max_shard_size="20KB")
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    routes = [[[type(y) for y in stacked(x)] for x in z.modules()] for z in (loaded, model)]
    assert routes[0] == routes[1] and int8_layers(loaded)
    assert_comes_back(loaded, tmp_path, max_shard_size="20KB")  # Over the files that it has mapped.
    assert error(logits(loaded.half().float()), logits(model)) < 0.1


PARTS = {
    "body": lambda model: model.bert,
    "head": lambda model: model.cls.predictions.transform,
    "one layer": lambda model: model.bert.encoder.layer[1].output.dense,
    "half of a tie": lambda model: model.cls,
    "shared with another": lambda model: nn.ModuleList([model.bert.encoder]),
}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_saved_over_its_source(tmp_path, part):
    build("bert", vocab_size=1024).save_pretrained(tmp_path)
    model = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    handle = quantize(PARTS[part](model))
    assert ("held elsewhere" in str(handle)) == (part in ("body", "half of a tie"))
    assert int8_layers(assert_comes_back(model, tmp_path))


def test_a_float_head_that_is_tied_again_is_saved_in_int8(tmp_path):
    model = build("bert", vocab_size=1024)
    quantize(model.bert)
    model.tie_weights()
    assert "cls.predictions.decoder" in int8_layers(assert_comes_back(model, tmp_path))


def test_other_classes_dtypes_and_heads(tmp_path):
    config = build("bert", num_labels=30).config
    quantize(model := transformers.BertForSequenceClassification(config).eval())
    model.save_pretrained(tmp_path)
    body = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert int8_layers(body) == int8_layers(model.bert)
    assert logits(body).dtype is torch.bfloat16 and error(logits(body), logits(model.bert)) < 0.1
    # The bytes of 30 rows would fit 31.
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path, num_labels=31)
    other = type(model).from_pretrained(tmp_path, num_labels=31, ignore_mismatched_sizes=True)
    assert type(other.classifier) is nn.Linear and logits(other).shape == (2, 31)
    body.save_pretrained(tmp_path)
    assert type(type(model).from_pretrained(tmp_path, num_labels=32).classifier) is nn.Linear


def test_a_float_model_that_shares_the_config_is_saved_as_floats(tmp_path):
    quantize(model := build("llama"))
    model.save_pretrained(tmp_path)
    assert_comes_back(type(model)(model.config).eval(), tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_a_save_that_stops_after_the_config_leaves_the_floats(tmp_path, monkeypatch):
    (floats := build("llama")).save_pretrained(tmp_path)
    quantize(model := copy.deepcopy(floats))
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", None)
    with pytest.raises(TypeError):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(floats))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_bytes_are_known_without_the_mark_in_the_config(tmp_path, family):
    quantize(model := copy.deepcopy(floats := build(family)))
    model.save_pretrained(tmp_path, variant="int8")
    floats.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, variant="int8", ignore_mismatched_sizes=True)
    assert int8_layers(loaded) == int8_layers(model) and any(
        map(list, map(stacked, loaded.modules()))
    )
    assert error(logits(loaded), logits(model)) < 1e-5


def test_a_new_head_may_have_the_shape_of_another_layer(tmp_path):
    quantize(model := transformers.BertForSequenceClassification(build("bert").config).eval())
    model.save_pretrained(tmp_path)
    other = type(model).from_pretrained(tmp_path, num_labels=32, ignore_mismatched_sizes=True)
    assert logits(other).shape == (2, 32) and error(logits(other.bert), logits(model.bert)) < 1e-5


def test_loads_that_cannot_be_in_int8_say_so(tmp_path):
    quantize(model := build("llama"))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"int8.*disk"):
        type(model).from_pretrained(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path)
    for config in model.config, build("llama").config:
        config.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"int8.*AutoModelForCausalLM"):
            LanguageModel.from_pretrained(tmp_path)


def test_weights_that_transformers_would_join_in_its_files_stay_apart(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.NomicBertConfig(num_attention_heads=2, **sizes)
    quantize(model := transformers.NomicBertModel(config).eval())
    assert_comes_back(model, tmp_path)


class Own(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=64):
        super().__init__()
        self.dense = nn.Linear(width, width)


class Head(nn.Linear):
    pass


@pytest.mark.parametrize("case", ["hub", "subclass"])
def test_a_save_that_could_not_be_loaded_writes_nothing(tmp_path, case):
    model = Own() if case == "hub" else build("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    quantize(model.dense if case == "hub" else model)
    if case == "subclass":
        model.lm_head = Head(32, 50, bias=False)
        model.tie_weights()
    with pytest.raises(RuntimeError, match=r"weight is quantised.*nothing was written"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    build("bert").bert.save_pretrained(tmp_path)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c".split()
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(tmp_path)
    parts = [modules.Transformer(str(tmp_path)), modules.Pooling(32), modules.Dense(32, 64)]
    model, texts = library.SentenceTransformer(modules=parts, device="cpu"), ["a b", "c a b b"]
    assert "1 × Linear: sentence-transformers loads it only in floats" in str(quantize(model))
    model.save(str(tmp_path), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert int8_layers(loaded) == int8_layers(model) != []
    assert error(*(x.encode(texts, convert_to_tensor=True) for x in (loaded, model))) < 1e-5
    before = contents(tmp_path)
    quantize(model[2].linear)
    with pytest.raises(RuntimeError, match="nothing was written"):
        model.save_pretrained(str(tmp_path))
    assert contents(tmp_path) == before


def run(program, folder):
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert not done.returncode, done.stderr


LOADS = """
model = LlamaForCausalLM.from_pretrained(sys.argv[1])
assert type(model.lm_head).__name__ == "QuantizedLinear"
"""
OURS_FIRST = """
import sys, fast_transformers
assert not {"transformers", "huggingface_hub"} & set(sys.modules)
from transformers import LlamaForCausalLM
"""
THEIRS_FIRST = """
import sys, pytest
from transformers import LlamaForCausalLM
with pytest.raises(RuntimeError, match="mismatch"):
    LlamaForCausalLM.from_pretrained(sys.argv[1])
import fast_transformers
"""


@pytest.mark.parametrize("imports", [OURS_FIRST, THEIRS_FIRST], ids=["ours", "theirs"])
def test_a_new_process_needs_our_import_before_or_after_theirs(tmp_path, imports):
    quantize(model := build("llama"))
    model.save_pretrained(tmp_path)
    run(imports + LOADS, tmp_path)


def resident_bytes(folder):
    """Of the files in it that this process has mapped."""
    total, is_counted = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            is_counted = str(folder) in line
        elif is_counted and line.startswith("Rss:"):
            total += int(line.split()[1]) << 10
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_file_of_the_floats_leaves_the_memory(tmp_path):
    build("bert", hidden_size=256).save_pretrained(tmp_path)
    model = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    expected = logits(model)
    assert resident_bytes(tmp_path) > 2**21
    quantize(model)
    assert error(logits(model), expected) < 0.5 and resident_bytes(tmp_path) == 0


HALVES = {
    f"{x}_{y}": size
    for x in ("encoder", "decoder")
    for y, size in {"layers": 1, "ffn_dim": 64, "attention_heads": 2}.items()
} | {"d_model": 64, "scale_embedding": True}
GEMMA = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}


@pytest.mark.parametrize("family", ["bart", "mbart", "m2m_100", "gemma", "gemma2", "gemma3_text"])
def test_scaled_embeddings_and_their_heads(tmp_path, family):
    is_gemma = family.startswith("gemma")
    kind = transformers.AutoModelForCausalLM if is_gemma else transformers.AutoModelForSeq2SeqLM
    config = transformers.AutoConfig.for_model(
        family, vocab_size=80, **GEMMA if is_gemma else HALVES
    )
    model = kind.from_config(config).eval()
    earlier, expected = copy.deepcopy(model), logits(model)
    quantize(model)
    assert "lm_head" in int8_layers(model) and error(logits(model), expected) < 0.05
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_comes_back(model, tmp_path)
    assert error(logits(pickle.loads(pickle.dumps(model))), logits(model)) < 1e-5
    with torch.no_grad():
        earlier.lm_head.weight.neg_()
    quantize(earlier, exclude=["lm_head"])  # As format 3 has them.
    model.load_state_dict(earlier.state_dict())
    assert error(logits(model), logits(earlier)) < 0.05
