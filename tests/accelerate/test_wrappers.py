"""Whatever is wrapped around an accelerated model, or changed meanwhile, it computes the same."""

import copy
import random
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from integrations.huggingface.tiny import batch, build
from torch import nn
from torch.nn import functional
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate, use_backend
from fast_transformers.integrations.huggingface import use_attention

pytestmark = pytest.mark.usefixtures("any_size", "any_processor")
both_checkpoints = pytest.mark.parametrize("reentrant", [True, False])


class Calls(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(self.inner, x)


def attend(linear, x):
    heads = linear(x).unflatten(2, (2, -1)).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def layer(dropout=0.0, **options):
    return nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True, **options)


MODELS = [
    partial(layer, norm_first=True, activation="gelu"),
    lambda: Calls(attend, nn.Linear(32, 32)),
    lambda: Calls(lambda bert, x: bert(x)[0], build("bert").bert.encoder),
    lambda: Calls(
        lambda llama, x: llama(inputs_embeds=x, use_cache=False)[0], build("llama").model
    ),
]


def hooked(model, function):
    part = random.Random(0).choice([x for x in model.modules() if isinstance(x, nn.Linear)])
    part.register_forward_hook(lambda module, x, y: 1.5 * y)
    return function


WRAPPERS = {
    "autocast": lambda model, f: torch.autocast("cpu")(lambda x: f(x)),
    "reentrant": lambda model, f: partial(checkpoint, f, use_reentrant=True),
    "checkpoint": lambda model, f: partial(checkpoint, f, use_reentrant=False),
    "compile": lambda model, f: torch.compile(f, backend="eager"),
    "hook": hooked,
}


def gradients(model, x, y):
    (y.float() * torch.arange(y.numel()).view(y.shape).sin()).sum().backward()
    found = [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]
    return y.detach().float(), torch.cat([g.flatten() for g in found])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(32))
def test_drawn_wrappers_in_any_order(seed):
    draw = random.Random(seed)
    untouched, x = draw.choice(MODELS)(), torch.randn(2, 12, 32)
    names, removed_early = draw.sample(list(WRAPPERS), draw.randint(1, 3)), draw.random() < 0.5
    results = []
    for accelerates, model in enumerate([untouched, copy.deepcopy(untouched)]):
        torch.compiler.reset()
        function, given = model, x.clone().requires_grad_()
        for name in names:
            function = WRAPPERS[name](model, function)
        with accelerate(model) if accelerates else ExitStack() as handle:
            y = function(given)
            if removed_early:
                handle.close()
            results.append(gradients(model, given, y))
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= (3e-2 if "autocast" in names else 1e-4) * expected.norm()


@both_checkpoints
@pytest.mark.parametrize(
    "change", ["removed", "accelerated", "mode", "back end", "hook", "dropout hook"]
)
def test_a_recomputation_draws_the_dropout_of_its_first_pass(change, reentrant):
    model, x, results = layer(0.3), torch.randn(4, 256, 32), []
    first_pass = {
        "mode": BaseTorchFunctionMode,
        "back end": partial(use_backend, "portable"),
        "hook": partial(model.self_attn.register_forward_hook, lambda *_: None),
        "dropout hook": partial(model.dropout.register_forward_hook, lambda *_: None),
    }.get(change, nullcontext)
    for function in model, partial(checkpoint, model, use_reentrant=reentrant):
        model.zero_grad(), torch.manual_seed(1)
        given = x.clone().requires_grad_()
        with ExitStack() as whole:
            with ExitStack() as first:
                if change != "accelerated":
                    (first if change == "removed" else whole).enter_context(accelerate(model))
                first.enter_context(first_pass())
                y = function(given)
            if change == "accelerated":
                whole.enter_context(accelerate(model))
            results.append(gradients(model, given, y))
    assert_close(*results, atol=2e-3, rtol=1e-3)
    del y
    assert not any("forward" in vars(module) for module in model.modules())


@both_checkpoints
@pytest.mark.parametrize("switch", ["before", "back", "between"])
def test_a_switched_attention_is_recomputed_as_it_first_ran(reentrant, switch):
    plain, tokens = build("gpt2").train(), batch()["input_ids"]
    checkpointed, results = copy.deepcopy(plain), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in plain, checkpointed:
        if switch != "between":
            use_attention(model, "full")
        torch.manual_seed(1)
        y = model(tokens, position_ids=torch.arange(5).repeat(2, 2), use_cache=False).logits
        if switch == "back":
            model.set_attn_implementation("sdpa")
        elif switch == "between":
            use_attention(model, "local", local_context=2)
        y.sin().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["subclass", "hook"])
def test_an_attention_of_ones_own_gets_the_masks_that_torch_gives(how):
    model, seen = layer(), []

    class Looking(nn.MultiheadAttention):
        def forward(self, *args, **kwargs):
            seen.append(kwargs)
            return super().forward(*args, **kwargs)

    if how == "subclass":
        model.self_attn = Looking(32, 2, batch_first=True)
    else:
        model.self_attn.register_forward_pre_hook(lambda *x: seen.append(x[2]), with_kwargs=True)
    call = torch.randn(2, 6, 32), torch.ones(6, 6).triu(1) > 0, torch.eye(2, 6).flip(1) > 0
    expected = model(*call)
    with accelerate(model):
        assert_close(model(*call), expected)
    assert_close(*seen)


def test_a_shallow_copy_runs_its_own_parts():
    model, x = layer(), torch.randn(2, 6, 32)
    plain = copy.copy(model)
    with accelerate(model):
        other = copy.copy(model)
        plain.norm_first = other.norm_first = True
        assert_close(other(x), plain(x))
        assert not torch.allclose(model(x), plain(x))


def test_out_and_a_mask_from_inference_mode():
    with torch.inference_mode():
        mask = torch.rand(6, 6) < 0.8
    weight, out, x = torch.randn(8, 8), torch.empty(6, 8), torch.randn(1, 1, 6, 8).requires_grad_()
    with accelerate(model := Calls(lambda _, x: functional.linear(x, weight, out=out))):
        assert model(x[0, 0].detach()) is out
    model = Calls(lambda _, x: functional.scaled_dot_product_attention(x, x, x, mask))
    expected = torch.autograd.grad(model(x).square().sum(), x)
    with accelerate(model):
        assert_close(torch.autograd.grad(model(x).square().sum(), x), expected)


def test_weights_that_the_config_asks_for():
    model = build("t5", attn_implementation="eager", output_attentions=True).encoder
    expected = model(**(inputs := batch())).attentions
    with accelerate(model):
        assert_close(model(**inputs).attentions, expected)


def test_routed_means_that_a_kernel_ran():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(8, 8), nn.Linear(8, 8))
    handle = accelerate(model)
    assert "Routed:\n  nothing" in str(handle) and "Not called yet:\n  2 × Linear" in str(handle)
    assert "1 × Conv1d: we have no kernel" in str(handle)
    model(torch.randn(1, 4, 8))  # Too small to be worth a backward pass of ours.
    assert "Routed:\n  nothing" in str(handle) and "because torch is as fast" in str(handle)
    with torch.no_grad():
        model(torch.randn(1, 4, 8))
    assert "Routed:\n  2 × Linear: dense layer (calls: 2)" in str(handle)


@torch.no_grad()
def test_the_parts_of_a_fused_block_count_as_called():
    handle = accelerate(block := build("llama").model.layers[0].mlp)
    block(torch.randn(1, 2, block.hidden_size))
    assert "Not called" not in str(handle) and "3 × Linear: dense layer (within" in str(handle)


@pytest.mark.parametrize("function", [accelerate, partial(use_attention, name="full")])
def test_a_pipeline_is_told_which_attribute_to_pass(function):
    with pytest.raises(TypeError, match=r"Pass its attribute \.model"):
        function(SimpleNamespace(model=nn.ReLU(), tokenizer=None))


def test_use_attention_that_changes_nothing_raises():
    with pytest.raises(ValueError, match="nothing would change"):
        use_attention(build("mamba"), "local", local_context=4)
