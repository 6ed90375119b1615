"""Writes format_2.pt.xz. Run it with commit d188687 installed, and never with a later one:

    PYTHONPATH=tests python tests/conformance/make_format_2.py

It has the cases of make_released_models.py, and those for what that release added.
"""

import lzma
import tempfile
import zlib
from functools import partial
from pathlib import Path

import torch
import transformers
from conformance import make_released_models as first
from conformance import saved_format_2 as calls
from conformance import saved_models as saved
from conformance.make_released_models import MODERN, build, builder, resumed
from torch import nn

from fast_transformers import accelerate, attention, feature_maps
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.integrations.huggingface import use_attention
from fast_transformers.models import LanguageModel
from fast_transformers.transformers import TransformerEncoder, TransformerEncoderLayer
from fast_transformers.utils import to_recurrent

TYPES = [
    x.replace("conditional-full", "conditional-full:causal-linear") for x in AttentionRegistry.keys
]
CAUSAL = [x for x in TYPES if AttentionRegistry[x.split(":")[0]][0].can_be_causal]
MIXERS = ["gated-deltanet", "kda", "gla", "mamba2"]
SCORES = {"sinks": True, "softcap": 3.0, "alibi": True, "qk_norm": True, "bias": "qkv"}
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {"head_dim": 4},
    "qwen3_5_text": DELTA,
}


def shaken(model):
    """Biases start as zeros and norms as ones, which would hide a mix-up."""
    for x in model.parameters():
        x.data += 0.2 * torch.randn_like(x)
    return model.eval()


def theirs(family):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return shaken(transformers.AutoModelForCausalLM.from_config(config))


def stacks():
    for name in TYPES:
        # Since format 3, AFT weights that do not state their formula need it stated.
        made = builder(attention_type=name, aft_legacy=False)
        weights = shaken(made.get()).state_dict()
        yield f"state_dict {name}", partial(calls.with_weights, made, weights)
    made = builder(attention_type=["full", "local"], n_layers=2, **MODERN | SCORES)
    yield "state_dict options", partial(calls.with_weights, made, shaken(made.get()).state_dict())
    yield "scores twin", resumed(to_recurrent(shaken(made.get())), "recurrent encoder")
    model = shaken(build(attention_type=MIXERS, n_layers=4, conv_size=3, **MODERN))
    yield "mixers twin", resumed(to_recurrent(model), "recurrent encoder")
    yield "mixers twin with its model", partial(saved.after_scaling, model, to_recurrent(model))
    favor = feature_maps.Favor.factory(deterministic_eval=True)
    model = build(attention_type="causal-linear", feature_map=favor)
    yield "Favor twin", resumed(to_recurrent(model), "recurrent encoder")
    yield "skip_padding", partial(saved.run, build(skip_padding=True), "padded encoder")


def by_hand():
    inner = attention.FullAttention(nn.Parameter(torch.tensor(0.7)), alibi=torch.tensor([1.0, 0.2]))
    layer = TransformerEncoderLayer(attention.AttentionLayer(inner, 4, 2), 4, activation=nn.GELU())
    model = LanguageModel(8, TransformerEncoder([layer, layer]))
    layer.norm_first, layer.norm1.eps = True, 0.5
    model.embedding.requires_grad_(False)
    model.head = nn.Sequential(nn.Tanh(), nn.Linear(4, 8))
    return model


def language_models():
    for name in CAUSAL:
        yield name, LanguageModel(8, build(attention_type=name, max_sequence_length=9))
    for name in "aft-full", "aft-simple":
        yield (
            f"legacy {name}",
            LanguageModel(8, build(attention_type=name, max_sequence_length=9, aft_legacy=True)),
        )
    options = MODERN | SCORES | {"event_dispatcher": "named", "conv_size": 2}
    hybrid = build(attention_type=["local", *MIXERS], n_layers=5, **options)
    yield "options", LanguageModel(8, hybrid, tie_embeddings=True).double()
    for name in (
        "RandomFourierFeatures",
        "SmoothedRandomFourierFeatures",
        "Favor",
        "GeneralizedRandomFeatures",
    ):
        factory = getattr(feature_maps, name).factory(
            n_dims=9 if "Smoo" in name else 8, deterministic_eval=True
        )
        yield name, LanguageModel(8, build(attention_type="causal-linear", feature_map=factory))
    factory = feature_maps.Favor.factory(seed=1, redraw=2)
    yield "seeded", LanguageModel(8, build(attention_type="causal-linear", feature_map=factory))
    yield "by hand", by_hand()
    yield "subclass", calls.Subclass(build(), 2.0)
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            theirs(family).save_pretrained(folder)
            yield family, LanguageModel.from_pretrained(folder)


def folders_and_pickles():
    for name, model in language_models():
        shaken(model).generate(calls.TOKENS, 3)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        yield f"folder {name}", partial(calls.from_folder, type(model), files)
        if name in (*FAMILIES, "options", "by hand", "Favor"):
            yield f"language model {name}", partial(calls.generated, model)


def changed_in_place():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    for name, call, model in [
        ("torch", calls.on_x, nn.TransformerEncoder(layer, 1).eval()),
        ("llama", saved.hidden_states, theirs("llama").model),
        ("qwen3_5", saved.hidden_states, theirs("qwen3_5_text").model),
    ]:
        accelerate(model)
        call(model)
        yield f"accelerated {name}", partial(calls.before_and_after_removal, call, model)
    for name, family in (
        ("causal-linear", "llama"),
        ("exact-topk", "qwen3"),
        ("full", "qwen3_5_text"),
    ):
        model = use_attention(theirs(family).model, name)
        saved.hidden_states(model)
        yield f"transformers {family} {name}", partial(saved.hidden_states, model)


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {}
    groups = first.models, first.features, first.masks, first.tools, first.pretrained
    for group in *groups, stacks, folders_and_pickles, changed_in_place:
        for name, case in group():
            file = saved.dump(case)
            with torch.no_grad():
                torch.manual_seed(0)
                cases[name] = zlib.decompress(file), saved.load(file)()
    # The cases repeat each other, so together they compress far better.
    with lzma.open(Path(__file__).with_name("format_2.pt.xz"), "wb") as file:
        torch.save(cases, file)
