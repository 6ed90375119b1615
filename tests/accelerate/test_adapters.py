"""A LoRA step on our routes is PEFT's and transformers' own: adapters, gate, rotation and loss."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from fast_transformers import accelerate, quantize
from fast_transformers._accelerate.huggingface import loss as _loss
from fast_transformers._accelerate.routes.adapters import Lora
from fast_transformers._accelerate.routes.route import ROUTED, stacked
from fast_transformers.functional.cross_entropy import cross_entropies

peft = pytest.importorskip("peft")
TOKENS = (torch.arange(2 * 160) ** 2 % 97).view(2, 160)
LABELS = TOKENS.where(TOKENS % 5 != 0, -100)
SIZES = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def small_loss_is_ours(monkeypatch):
    monkeypatch.setattr(_loss, "_FEWEST_LOGITS", 0)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_attention_heads=4))


def adapted(model, **options):
    torch.manual_seed(1)
    settings = {"r": 64, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | options)).train()


def trained(model):
    return [x for x in model.parameters() if x.requires_grad]


def step(model, **arguments):
    loss = model(TOKENS, labels=LABELS, use_cache=False, **arguments).loss
    return loss, *torch.autograd.grad(loss, trained(model), materialize_grads=True)


def nodes(x):
    found, waiting = set(), [x.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [x for x, _ in node.next_functions]
    return {getattr(getattr(x, "operator", None), "name", x.name()) for x in found}


def assert_near(found, expected, tolerance=1e-4):
    for ours, right in zip(found, expected, strict=True):
        assert type(ours) is torch.Tensor and ours.dtype is right.dtype
        assert (ours - right).norm() <= tolerance * right.norm()


def two_adapters(model):
    model.add_adapter("other", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def hook(model):
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].register_forward_hook(lambda module, x, y: 2 * y)


CASES = {
    "plain": ({}, None),
    "scaled": ({"use_rslora": True, "lora_alpha": 3}, None),
    "some layers": ({"target_modules": ["q_proj", "down_proj"]}, None),
    "a bias": ({"lora_bias": True}, None),
    "DoRA": ({"use_dora": True}, None),
    "two adapters": ({}, two_adapters),
    "a hook": ({}, hook),
    "checkpointing": ({}, lambda model: model.gradient_checkpointing_enable()),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_theirs(case):
    options, change = CASES[case]
    model = adapted(llama(), **options)
    if change:
        change(model)
    expected = step(model)
    with accelerate(model):
        assert_near(step(model), expected)
        with torch.no_grad():
            assert_near([model(TOKENS, labels=LABELS).loss], expected[:1])
    assert not any("forward" in vars(x) for x in model.modules())


def test_merged_and_disabled_adapters_add_nothing_more():
    def results():
        with model.disable_adapter():
            bare = model(TOKENS).logits
        model.merge_adapter()
        merged = model(TOKENS).logits
        model.unmerge_adapter()
        return bare, merged

    model = adapted(llama())
    expected = results()
    accelerate(model)
    assert_near(results(), expected)


def test_half_precision_keeps_its_dtypes():
    model = adapted(llama().bfloat16())
    expected = step(model, num_items_in_batch=77)
    accelerate(model)
    assert_near(step(model, num_items_in_batch=77), expected, 0.05)


def test_dropout_drops_only_in_training():
    model = adapted(llama(), lora_dropout=0.5)
    expected = step(model.eval())
    accelerate(model)
    assert_near(step(model), expected)
    assert (step(model.train())[1] - expected[1]).norm() > 0.1 * expected[1].norm()


def test_second_derivatives_are_theirs():
    def curvature():
        loss = model(TOKENS, labels=LABELS).loss
        slopes = torch.autograd.grad(loss, trained(model), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), trained(model))

    model = adapted(llama())
    model.set_attn_implementation("eager")
    expected = curvature()
    accelerate(model)
    assert_near(curvature(), expected, 1e-3)


def test_adapters_that_come_after_quantize_are_routed():
    model = llama()
    quantize(model)
    for x in adapted(model), copy.deepcopy(model):
        loss = x(TOKENS, labels=LABELS).loss
        assert {"gate", "int8_adapted", "_RotationBackward", "_CrossEntropiesBackward"} <= nodes(
            loss
        )
        routes = [route for y in x.modules() for route in stacked(y) if type(route) is Lora]
        assert [route.calls[ROUTED] for route in routes] == 7 * [1]


@pytest.mark.parametrize("case", ["plain", "scaled", "two adapters", "a hook", "checkpointing"])
def test_a_step_in_int8_is_theirs(case):
    """A last bit may flip a rounding, so they agree to the precision of int8."""
    (options, change), model = CASES[case], llama()
    quantize(model)
    model = adapted(model, **options)
    if change:
        change(model)
    found = step(model)
    for route in (route for x in model.modules() for route in stacked(x)):
        route.active = False
    assert_near(found, step(model), 0.03)


def test_a_norm_keeps_its_route_when_the_kernels_package_deletes_it():
    model = llama()
    model.model._use_kernels = True  # As from_pretrained leaves it, if that package is there.
    norm = model.model.norm
    with accelerate(model):
        route = norm.forward
        for calls in 1, 2:
            del norm.forward
            model(TOKENS)
            assert norm.forward is route and route.calls[ROUTED] == calls
    assert "forward" not in vars(norm)


def test_a_label_beyond_the_vocabulary_is_torchs_error():
    accelerate(model := llama())
    with pytest.raises(IndexError, match="out of bounds"):
        model(TOKENS, labels=TOKENS + 50)


def test_cross_entropies_are_torchs():
    logits, targets = 30 * torch.randn(40, 20_000), torch.randint(1, 20_000, (40,))
    logits[:, 0] = -torch.inf
    results = []
    for function in cross_entropies, torch.nn.CrossEntropyLoss(reduction="none"):
        losses = function(x := logits.clone().requires_grad_(), targets)
        seeds = torch.arange(80.0).view(2, 40)
        batch = torch.autograd.grad(losses, x, seeds, is_grads_batched=True, retain_graph=True)
        results.append([losses, *batch, *torch.autograd.grad(losses, x, seeds[0])])
    assert_close(*results, atol=1e-4, rtol=1e-4)
