"""Under `accelerate`, a published model runs as our layers and gives what it gave."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from families.drawn import ENCODER_DECODERS, FAMILIES, draw
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert
from transformers.models.llama import modeling_llama

from fast_transformers import accelerate, quantize, use_backend
from fast_transformers._families import Body, Part

MASKS = type(ALL_MASK_ATTENTION_FUNCTIONS)._global_mapping
RAN, LEFT = "our own layers in its place (calls", "our own layers in its place, because"


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def ran(handle):
    return RAN in str(handle) and LEFT not in str(handle)


def real_logits(model, inputs):
    logits = model(**inputs, **{"use_cache": False} if model.can_generate() else {}).logits
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return logits[real.bool()] if logits.dim() == 3 else logits


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_all_outputs_stay(family, side):
    model, inputs = draw(family, len(side), side)
    if family == "t5":  # A padded token before the first of a target takes a mean there.
        inputs.pop("decoder_attention_mask")
    expected = model(**inputs)
    with accelerate(model) as handle:
        found = model(**inputs)
    assert ran(handle), str(handle)
    assert type(found) is type(expected) and list(found) == list(expected)
    for name in found.keys() - {"cache"}:
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_stay(family, skip_padding):
    model, inputs = draw(family, 2, "right")

    def results():
        logits = real_logits(model, inputs)
        weights = [x for x in model.parameters() if x.requires_grad]
        return logits, torch.autograd.grad(logits.sin().mean(), weights, materialize_grads=True)

    expected = results()
    with accelerate(model, skip_padding) as handle, use_backend("native"):
        assert_close(results(), expected)
    assert ran(handle), str(handle)
    assert ("skipping padding (calls" in str(handle)) == (skip_padding and family != "vit")


def test_padding_that_reaches_a_result_is_computed():
    model, inputs = draw("bert", 1, "left")  # Its pooler reads the first position.
    expected = model(**inputs).logits
    with accelerate(model, skip_padding=True) as handle, use_backend("native"):
        assert_close(model(**inputs).logits, expected)
    assert ran(handle) and "skipping padding, because" in str(handle)


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", *ENCODER_DECODERS[:2]])
@torch.no_grad()
def test_int8(family):
    model, inputs = draw(family, 0)
    expected = real_logits(model, inputs)
    handle = quantize(model)
    assert (real_logits(model, inputs) - expected).norm() < 0.2 * expected.norm()
    assert ran(handle), str(handle)


def test_quantize_frees_the_floats_that_a_counterpart_has_borrowed():
    model, inputs = draw("llama", 0)
    accelerate(model)
    real_logits(model, inputs)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    quantize(model)
    assert weight() is None


def scaled(module):
    return module.register_forward_hook(lambda module, x, y: 2 * y)


def subclassed(module):
    kind = type(module)
    module.__class__ = type("Own", (kind,), {"forward": lambda self, x: -kind.forward(self, x)})


#: Each changes a Llama. With it stands the reason that the handle must give, if there is one.
CHANGES = [
    (lambda m, _: scaled(m.layers[0].mlp), "layers.0.mlp has a hook"),
    (lambda m, _: subclassed(m.layers[0].mlp), "Own"),
    (lambda m, _: setattr(m.norm, "forward", lambda x: x), "norm has a forward of its own"),
    (lambda m, _: setattr(m.norm, "variance_epsilon", 3.0), "norm.variance_epsilon is not as"),
    (lambda m, _: setattr(m.layers[1].self_attn, "scaling", 1.0), "scaling is not as"),
    (lambda m, _: setattr(m.layers[0].mlp, "act_fn", nn.Tanh().eval()), "act_fn is a Tanh"),
    (lambda m, _: m.rotary_emb.inv_freq.mul_(1.01), "inv_freq is not as"),
    (lambda m, _: setattr(m, "layers", m.layers[:1].eval()), "layers.1 is not as"),
    (lambda m, _: setattr(m.config, "rms_norm_eps", 1.0), "variance_epsilon is not as"),
    (lambda m, _: setattr(m.config, "is_causal", False), "is_causal"),
    (lambda m, _: m.double(), "float32"),
    (lambda m, _: m.layers[0].train(), "training mode"),
    (lambda m, p: p.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *x: x[:2]), "patched"),
    (lambda m, p: p.setattr(modeling_llama, "rotate_half", lambda x: x), "patched"),
    (lambda m, p: p.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x), "patched"),
    (lambda m, _: m.rotary_emb.inv_freq.data.div_(4), "inv_freq is not as"),
    (lambda m, _: setattr(m.norm, "extra_repr", str), "extra_repr of its own"),
    (lambda m, p: p.setattr(type(m.norm), "extra_repr", lambda self: ""), "patched"),
    (lambda m, p: p.setitem(MASKS, "sdpa", lambda **_: None), "mask is patched"),
    (lambda m, _: m.norm.weight.data.mul_(2), None),
    (lambda m, _: setattr(m.norm, "weight", nn.Parameter(-m.norm.weight)), None),
    (lambda m, _: m.load_state_dict({k: -x for k, x in m.state_dict().items()}, assign=True), None),
    (lambda m, _: m.layers.insert(0, m.layers.pop(1)), "layer_idx is not as"),
    (lambda m, _: scaled(m.layers[0].mlp).remove(), None),
    (lambda m, _: m(torch.tensor([[5]]), output_hidden_states=True), "output_hidden_states"),
]


@pytest.mark.parametrize(("change", "reason"), CHANGES)
@torch.no_grad()
def test_a_change_after_the_first_call_is_followed(change, reason, monkeypatch):
    model, inputs = draw("llama", 0)
    with accelerate(model) as handle:
        real_logits(model, inputs)
        change(model.model, monkeypatch)
        model.lm_head.to(model.model.dtype)
        found = real_logits(model, inputs)
    assert_close(found, real_logits(model, inputs))
    left = [line for line in str(handle).splitlines() if LEFT in line]
    assert RAN in str(handle) and len(left) == bool(reason), str(handle)
    assert not reason or reason in left[0]


def test_a_backward_hook_that_comes_later_runs():
    model, inputs, seen = *draw("bert", 0), []
    with accelerate(model):
        model(**inputs)
        model.bert.encoder.layer[0].output.register_full_backward_pre_hook(
            lambda *x: seen.append(1)
        )
        model(**inputs).logits.sum().backward()
    assert seen


@pytest.mark.parametrize("factors", [(1.01, 1), (1, 1.01)], ids=["states", "pooled"])
def test_a_counterpart_that_does_not_match_is_not_used(monkeypatch, factors):
    model, inputs = draw("bert", 0)
    expected, forward = model(**inputs).logits, Body.forward
    monkeypatch.setattr(
        Body, "forward", lambda *x, **y: list(map(torch.mul, forward(*x, **y), factors))
    )
    with accelerate(model) as handle:
        assert_close(model(**inputs).logits, expected)
    assert "do not match it" in str(handle)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"attention_mask": torch.rand(3, 1, 11, 11) < 0.8}, "not (N, L)"),
        ({"attention_mask": None, "position_ids": torch.arange(11)[None] % 6}, "packed"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_what_the_counterpart_lacks_takes_the_routes(more, reason):
    model, inputs = draw("llama", 0)
    expected = model(**inputs | more, use_cache=False).logits
    with accelerate(model) as handle:
        assert_close(model(**inputs | more, use_cache=False).logits, expected)
    assert RAN not in str(handle) and reason in str(handle)


def test_positional_arguments_embeddings_and_tuples():
    model, inputs = draw("bert", 0)
    model, (ids, mask, types) = model.bert, inputs.values()

    def results():
        embedded = model(inputs_embeds=model.embeddings.word_embeddings(ids), return_dict=False)
        return tuple(model(ids, mask, types).values()), embedded

    expected = results()
    with accelerate(model) as handle:
        assert_close(results(), expected)
    assert ran(handle)


def test_training_steps_between_calls():
    plain, inputs = draw("bert", 0, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = copy.deepcopy(plain)
    handle = accelerate(model)
    for x in plain, model:
        optimizer = torch.optim.SGD(x.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            x.train()(**inputs, labels=torch.tensor([0, 1, 1])).loss.backward()
            optimizer.step()
            with torch.inference_mode():
                x.eval()(**inputs)
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert ran(handle)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_has_a_counterpart_of_its_own(duplicate):
    model, inputs = draw("bert", 0)
    with accelerate(model):
        expected = model(**inputs).logits
        other = duplicate(model)
        model.bert.embeddings.LayerNorm.weight.zero_()
        assert_close(other(**inputs).logits, expected)
    assert ran(accelerate(other))


def test_threads_share_a_model():
    model, inputs = draw("bert", 0)
    texts = [inputs["input_ids"][:1, :length] for length in range(2, 10)]
    run = torch.no_grad()(lambda ids: model(ids).logits)
    expected = list(map(run, texts))
    with accelerate(model) as handle, ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, 4 * texts)), 4 * expected)
    assert ran(handle)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_building_it_draws_no_random_number_and_calls_no_hook(mode):
    model, inputs, seen = *draw("bert", 0), []
    model.bert.register_forward_hook(lambda *x: seen.append(1))
    state = torch.get_rng_state()
    with accelerate(model) as handle, mode():
        model(**inputs)
    assert ran(handle) and seen == [1] and torch.equal(torch.get_rng_state(), state)


def test_a_patch_that_changes_no_number_still_runs(monkeypatch):
    model, inputs, seen = *draw("bert", 0), []
    forward = modeling_bert.BertLayer.forward
    spy = lambda *x, **y: seen.append(1) or forward(*x, **y)  # noqa: E731
    monkeypatch.setattr(modeling_bert.BertLayer, "forward", spy)
    with accelerate(model):
        model(**inputs)
    assert len(seen) == model.config.num_hidden_layers


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("prepare", [accelerate, quantize])
def test_it_is_built_once_and_seldom_for_a_model_that_keeps_changing(mode, prepare, monkeypatch):
    model, inputs = draw("bert", 0)
    built, borrow = [], Part.borrow
    monkeypatch.setattr(Part, "borrow", lambda *x: built.append(x[1]) or borrow(*x))
    prepare(model)
    for _ in range(3):
        with mode():
            model.to("cpu").eval()(**inputs)
    assert built.count(model.bert) == 1
    for model.bert.count in range(20):
        with mode():
            model(**inputs)
    assert built.count(model.bert) == 9


def test_a_replaced_activation_and_weights_that_are_lent():
    model, inputs = draw("bert", 0, hidden_act="gelu_pytorch_tanh")
    lent = {name: 1.1 * x for name, x in model.named_parameters()}

    def results(model):
        first = model(**inputs).logits, torch.func.functional_call(model, lent, (), inputs).logits
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.tanh
        return *first, model(**inputs).logits

    expected = results(copy.deepcopy(model))
    with accelerate(model):
        assert_close(results(model), expected)


@torch.no_grad()
def test_a_bad_first_image_does_not_turn_it_off():
    model, inputs = draw("vit", 0)
    with accelerate(model) as handle:
        with pytest.raises(ValueError):
            model(torch.randn(1, 3, 8, 8))
        model(inputs["pixel_values"] * torch.nan), model(**inputs)
    assert f"{RAN}: 2)" in str(handle)
