import json
import sys

import pytest
import safetensors.torch
import torch
from models.helpers import PROMPTS, VOCABULARY, encoder, small_model
from torch import nn

from fast_transformers import attention
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.events import EventDispatcher
from fast_transformers.feature_maps import Favor, GeneralizedRandomFeatures
from fast_transformers.models import LanguageModel
from fast_transformers.transformers import TransformerEncoder, TransformerEncoderLayer

TOKENS = torch.tensor([PROMPTS[0]])
CAUSAL_TYPES = [
    "conditional-full:causal-linear" if name == "conditional-full" else name
    for name in AttentionRegistry.keys
    if (kind := AttentionRegistry[name][0]).__module__.startswith("fast_transformers.")
    and kind.can_be_causal
]


def round_trip(model, folder):
    logits, generated = model(TOKENS), model.generate(PROMPTS, 4)
    model.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder)
    assert type(loaded) is type(model) and repr(loaded) == repr(model)
    assert not any(part.training for part in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    trainable = [[(n, x.requires_grad) for n, x in m.named_parameters()] for m in (loaded, model)]
    assert trainable[0] == trainable[1]
    assert torch.equal(loaded(TOKENS), logits)
    assert loaded.generate(PROMPTS, 4) == generated
    return loaded


def test_a_hybrid_of_every_causal_type(tmp_path):
    model = small_model(CAUSAL_TYPES, n_layers=len(CAUSAL_TYPES), max_sequence_length=16)
    round_trip(model, tmp_path / "new" / "folder")
    files = sorted((tmp_path / "new" / "folder").iterdir())
    assert [file.name for file in files] == ["config.json", "model.safetensors"]
    assert files[0].stat().st_mode == files[1].stat().st_mode


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_options_ties_and_dtypes(tmp_path, dtype):
    options = {"activation": "swiglu", "normalization": "rms", "norm_first": True, "bias": "qkv"}
    options |= {"rotary": True, "rotary_fraction": 0.5, "qk_norm": True, "n_kv_heads": 1}
    options |= {"sinks": True, "softcap": 3.0, "local_context": [3, 7], "event_dispatcher": "mine"}
    model = small_model("local", True, **options).to(dtype)
    model.stop_tokens = (1, 2)
    loaded = round_trip(model, tmp_path)
    assert loaded.head.weight is loaded.embedding.weight and loaded.stop_tokens == (1, 2)
    assert loaded.encoder.event_dispatcher is EventDispatcher.get("mine")
    converted = LanguageModel.from_pretrained(tmp_path, torch.float32)
    assert {x.dtype for x in converted.parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", [Favor, GeneralizedRandomFeatures])
def test_random_features(tmp_path, kind):
    features = kind.factory(deterministic_eval=True)
    round_trip(small_model("causal-linear", feature_map=features), tmp_path)


def test_a_model_built_and_changed_by_hand(tmp_path):
    inner = attention.FullAttention(nn.Parameter(torch.tensor(0.7)), alibi=torch.tensor([1.0, 0.2]))
    layer = TransformerEncoderLayer(attention.AttentionLayer(inner, 8, 2), 8, activation=nn.GELU())
    model = LanguageModel(VOCABULARY, TransformerEncoder([layer, layer]))
    layer.norm_first, layer.norm1.eps = True, 0.5
    layer.norm1.weight, layer.norm2.weight = map(nn.Parameter, torch.rand(2, 8))  # Views.
    model.embedding.requires_grad_(False)
    model.head = nn.Sequential(nn.Tanh(), nn.Linear(8, VOCABULARY))
    first, second = round_trip(model.eval(), tmp_path).encoder.layers
    assert first.linear1.weight is second.linear1.weight


def test_registered_types_and_subclasses(tmp_path, registry):
    class Doubled(attention.FullAttention, name="doubled"):
        def attend(self, q, k, v, context):
            return 2 * super().attend(q, k, v, context)

    class Mine(LanguageModel):
        pass

    round_trip(Mine(VOCABULARY, encoder("doubled")).eval(), tmp_path)
    with pytest.raises(ValueError, match="has a 'Mine', which is unknown"):
        LanguageModel.from_pretrained(tmp_path)


class Foreign(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: setattr(x, "linear2", Foreign(24, 16)), r"layers\.1\.linear2 is a .*Foreign"),
        (lambda x: setattr(x, "activation", lambda y: y), r"layers\.1\.activation is <function"),
        (lambda x: setattr(x.norm1, "forward", torch.relu), r"norm1\.forward is patched"),
        (lambda x: x.register_forward_hook(print), r"layers\.1 has a hook"),
        (lambda x: x.to("meta"), "cannot be saved"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, change, message):
    model = small_model()
    change(model.encoder.layers[1])
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    small_model().save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        small_model("gla").save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "has version 3, but this release reads 1 and 2"),
        ('"nn.LayerNorm"', '"subprocess.Popen"', "'subprocess.Popen', which is unknown"),
        ('"function": "relu"', '"function": "os.system"', "os.system.*unknown"),
        (
            '"version": 2, "model": {',
            '"version": 2, "model": {"changes": {"forward": 1}, ',
            "sets forward",
        ),
        ('"d_ff":', '"norm_first": "no", "d_ff":', "norm_first is 'no'"),
        ('"d_ff":', '"bias": false, "d_ff":', "has no place"),
        ('"n_heads":', '"qk_norm": true, "n_heads":', "query_norm.weight is missing"),
        ('"vocab_size": 50', '"vocab_size": 51', r"is \(50, 16\), but the config says"),
        ('"d_ff"', '"width"', "is damaged"),
        ('"class"', '"kind"', "is damaged"),
        ("}}", "", "is not valid JSON"),
    ],
)
def test_a_damaged_config(tmp_path, old, new, message):
    small_model("full", n_layers=1).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace(old, new))
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_pretrained(tmp_path)


def test_missing_and_damaged_files(tmp_path):
    small_model().save_pretrained(tmp_path)
    loaded, weights = LanguageModel.from_pretrained(tmp_path), tmp_path / "model.safetensors"
    logits = loaded(TOKENS)
    weights.write_bytes(weights.read_bytes()[:-2000])
    assert torch.equal(loaded(TOKENS), logits)
    with pytest.raises(ValueError, match="damaged or incomplete"):
        LanguageModel.from_pretrained(tmp_path)
    for file, message in (weights, "Only safetensors"), (tmp_path / "config.json", "no config"):
        file.unlink()
        with pytest.raises(FileNotFoundError, match=message):
            LanguageModel.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        LanguageModel.from_pretrained(tmp_path / "nothing")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match=r"\[huggingface\]"):
        small_model().save_pretrained(tmp_path)
