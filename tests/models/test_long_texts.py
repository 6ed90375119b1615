"""Swapping, the loss, the prompt cache, stretched positions and the way back to transformers."""

import copy
import random

import pytest
import torch
import transformers
from models.helpers import PROMPTS, VOCABULARY, greedy, small_model
from models.test_pretrained import HYBRID, TOKENS, WINDOW, assert_same_tokens, published
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fast_transformers import swap_attention
from fast_transformers.builders import RecurrentEncoderBuilder, TransformerDecoderBuilder
from fast_transformers.integrations.huggingface import use_attention
from fast_transformers.models import LanguageModel, PromptCache, _loss
from fast_transformers.models._readers import Stepper

SWAPS = {
    "block-sparse": {"block_size": 2, "n_blocks": 3},
    "local": {"local_context": 4, "global_tokens": 2},
    "causal-linear": {},
    "gated-deltanet": {},
}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("name", SWAPS)
def test_a_swapped_model_trains_generates_and_saves(tmp_path, name, family):
    published(tmp_path, family, **(HYBRID if family != "llama" else {}))
    model = LanguageModel.from_pretrained(tmp_path)
    before, kept = model(TOKENS), set(model.parameters())
    assert swap_attention(model, name, [-1], **SWAPS[name]) is model
    assert not any(x.training for x in model.modules())
    assert kept <= set(model.parameters()) or (name, family) == ("gated-deltanet", "qwen3_5_text")
    assert not torch.allclose(model(TOKENS), before)
    assert model.generate(PROMPTS, 6) == [greedy(model, x, 6) for x in PROMPTS]
    model.loss(TOKENS).backward()
    assert all(x.grad is not None for x in model.parameters())
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(LanguageModel.from_pretrained(tmp_path / "ours")(TOKENS), model(TOKENS))
    with pytest.raises(ValueError, match=r"layers\.\d\.attention\."):
        model.save_pretrained(tmp_path / "theirs", format="transformers")
    assert not (tmp_path / "theirs").exists()
    if name != "gated-deltanet":
        assert torch.equal(swap_attention(model, "full", [1])(TOKENS), before)


def test_a_swap_keeps_what_the_scores_were_trained_with():
    options = {"softmax_temp": 2.0, "softcap": 1.0, "sinks": True, "attention_dropout": 0.3}
    model = small_model("full", **options).double()
    before = model(TOKENS)
    assert_close(swap_attention(model, "local", local_context=99)(TOKENS), before)
    assert model.encoder.layers[0].attention.inner_attention.dropout.p == 0.3
    waived = {"softmax_temp": None, "softcap": None, "sinks": False}
    assert swap_attention(model, "gla", **waived)(TOKENS).dtype is torch.float64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"attention_type": "clustered", "clusters": 2}, "later tokens"),
        ({"attention_type": "locl"}, "Did you mean 'local'"),
        ({"attention_type": "full", "local_context": 4}, "has no option local_context"),
        ({"attention_type": "full", "layers": [0, 2]}, "from 0 to 1"),
    ],
)
def test_a_refused_swap_changes_nothing(call, message):
    model = small_model()
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        swap_attention(model, **call)
    assert list(model.modules()) == before


def test_decoders_keep_their_cross_attention_and_recurrent_stacks_step():
    decoder = swap_attention(TransformerDecoderBuilder.from_kwargs(n_layers=1).get(), "retention")
    kinds = [type(x.inner_attention).__name__ for x in list(decoder.layers[0].children())[:2]]
    assert kinds == ["RetentionAttention", "FullAttention"]
    stack = swap_attention(RecurrentEncoderBuilder.from_kwargs(n_layers=1).get(), "delta")
    assert stack(torch.randn(2, 256))[1][0][0].shape == (2, 4, 64, 64)


REAL = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 1, 0]]).bool()
LOSSES = {
    "plain": ({}, [1, 4, 1, 5, 9, 2, 6, 5, -100]),
    "padded": ({"length_mask": REAL}, [-100, 4, 5, -100, 9, 2, 6, -100, -100]),
    "packed": ({"cu_seqlens": torch.tensor([0, 3, 3, 9])}, [1, 4, -100, 5, 9, 2, 6, 5, -100]),
}


@pytest.mark.parametrize("change", ["none", "head", "model", "targets"])
@pytest.mark.parametrize("case", LOSSES)
def test_the_loss_is_the_cross_entropy_of_the_logits(case, change, monkeypatch):
    monkeypatch.setattr(_loss, "_LOGITS_AT_ONCE", 2 * VOCABULARY)
    model, (options, targets) = small_model(tie_embeddings=True), LOSSES[case]
    if change in ("head", "model"):
        (model.head if change == "head" else model).register_forward_hook(lambda *x: 2 * x[2])
    targets, weights = torch.tensor([targets]), list(model.parameters())
    targets = targets.where(targets != 4, 0) if change == "targets" else targets
    expected = cross_entropy(model(TOKENS, **options)[0], targets[0])
    options = options | ({"targets": targets} if change == "targets" else {})
    found, gradients = model.loss(TOKENS, **options), torch.autograd.grad(3 * expected, weights)
    assert_close(found, expected)
    for again in {}, {}, {"create_graph": True}:
        assert_close(torch.autograd.grad(3 * found, weights, retain_graph=True, **again), gradients)
    with torch.no_grad():
        assert_close(model.loss(TOKENS, **options), expected)


def test_the_loss_never_holds_all_the_logits(monkeypatch):
    monkeypatch.setattr(_loss, "_LOGITS_AT_ONCE", 20 * VOCABULARY)
    model, rows = small_model(), []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            y = function(*args, **kwargs or {})
            if getattr(y, "shape", ())[-1:] == (VOCABULARY,):
                rows.append(y.numel() // VOCABULARY)
            return y

    with Sizes():
        model.loss(torch.randint(VOCABULARY, (1, 200))).backward()
    assert max(rows) == 20
    for call, message in (
        ({"tokens": TOKENS[:, :1]}, "No position"),
        ({"targets": TOKENS * 9}, "outside"),
    ):
        with pytest.raises(ValueError, match=message):
            model.loss(**{"tokens": TOKENS} | call)


@pytest.fixture
def read(monkeypatch):
    """The numbers of tokens that have been prefilled."""
    counts, start = [], Stepper.__init__

    def counting(self, twin, texts, *options):
        counts.append(len(texts[0]) - (options[2][0].last.length if len(options) > 2 else 0))
        start(self, twin, texts, *options)

    monkeypatch.setattr(Stepper, "__init__", counting)
    return counts


STACKS = ["full", "delta", ["gated-deltanet", "full"], ["local", "block-sparse"]]


@pytest.mark.parametrize("types", STACKS, ids=str)
def test_a_chat_is_read_once(types, read):
    model, cache, text = small_model(types, rotary=True), PromptCache(), PROMPTS[0]
    for _ in range(3):
        text = text + model.generate([text], 4, cache=cache)[0] + [7, 8]
    assert read == [9, 3, 3] and cache.tokens == [text[:-3]] and cache.nbytes > 0
    model.generate([[*text[:17], 0 if text[17] else 1]], 1, cache=cache)
    assert read[-1] == (1 if types == "full" else 3)  # From the end of the second prompt.


@pytest.mark.parametrize("cache_dtype", [None, torch.int8])
@pytest.mark.parametrize("types", STACKS, ids=str)
def test_a_cache_gives_the_tokens_of_a_fresh_call(types, cache_dtype):
    model, cache = small_model(types, rotary=True, block_size=2, n_blocks=4), PromptCache()
    rng, text = random.Random(0), list(PROMPTS[0])
    for turn in range(14):
        prompts = [text, text[:3]][: rng.choice([1, 1, 2])]
        fresh, cached = (
            model.generate(
                prompts,
                3,
                1.0,
                generator=torch.Generator().manual_seed(turn),
                cache=x,
                cache_dtype=cache_dtype,
            )
            for x in (None, cache)
        )
        assert cached == fresh
        cut = rng.randrange(1, len(text) + 1)
        text = rng.choice(
            [text, text + fresh[0], text + fresh[0][:2], text[:cut], [*text[:cut], 3, 4]]
        )
        if turn % 4 == 3:
            rng.choice([model.embedding, model.encoder.layers[0].linear2]).weight.data.neg_()


ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "truncate": False,
        "beta_fast": 2,
        "mscale": 1,
        "mscale_all_dim": 0.5,
    }
    | ORIGINAL,
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda x: x["rope_type"])
def test_scaled_positions_match_transformers_past_their_original_length(tmp_path, scaling):
    theirs = published(
        tmp_path, rope_parameters=dict(scaling), max_position_embeddings=64, head_dim=16
    )
    ours, tokens = LanguageModel.from_pretrained(tmp_path), torch.randint(VOCABULARY, (2, 90))
    assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    assert_same_tokens(ours, theirs, PROMPTS, 20)
    ours.save_pretrained(tmp_path / "ours")
    assert torch.equal(LanguageModel.from_pretrained(tmp_path / "ours")(tokens), ours(tokens))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": SCALINGS[2], "max_position_embeddings": 64}),
        ("qwen2", WINDOW),
        ("qwen3", {"head_dim": 12}),
        ("qwen3_5_text", HYBRID | {"attention_bias": True}),
    ],
)
def test_the_way_back(tmp_path, family, fields):
    published(tmp_path, family, **copy.deepcopy(fields))
    ours = LanguageModel.from_pretrained(tmp_path)
    with pytest.raises(FileExistsError):
        ours.save_pretrained(tmp_path, format="transformers")
    for _ in range(2):
        ours.encoder.layers[0].linear2.weight.data *= 2
        ours.save_pretrained(tmp_path / "back", format="transformers")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "back", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=0)


def test_a_built_llama_goes_back_and_any_other_names_what_is_in_the_way(tmp_path):
    options = {"norm_first": True, "normalization": "rms", "activation": "swiglu", "rotary": True}
    ours = small_model("full", **options)
    ours.save_pretrained(tmp_path, format="transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=0)
    for change in {"rotary": False}, {"norm_first": False}, {"softcap": 2.0}, {"softmax_temp": 1}:
        with pytest.raises(ValueError, match=rf"layers\.0.*{next(iter(change))}"):
            small_model("full", **options | change).save_pretrained(tmp_path, "transformers")


def test_transformers_models_get_block_sparse_but_no_moved_positions(tmp_path):
    theirs, options = published(tmp_path), SWAPS["block-sparse"]
    ours = swap_attention(LanguageModel.from_pretrained(tmp_path), "block-sparse", **options)
    use_attention(theirs, "block-sparse", **options)
    assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=0)
    assert_same_tokens(ours, theirs, PROMPTS, 8)
    with pytest.raises(ValueError, match="swap_attention"):
        use_attention(theirs, "local", **SWAPS["local"])
