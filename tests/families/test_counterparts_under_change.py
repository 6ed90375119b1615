"""Whatever is done to a model with a counterpart, it computes what a plain one does."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from families.drawn import draw
from torch import nn
from torch.utils.checkpoint import checkpoint

from fast_transformers import accelerate, use_backend


def some_linear(model, seed):
    return random.Random(seed).choice([x for x in model.modules() if type(x) is nn.Linear])


def hook(model, inputs, seed):
    some_linear(model, seed).register_forward_hook(lambda module, x, y: 1.5 * y)


def passing_hook(model, inputs, seed):
    with some_linear(model, seed).register_forward_hook(lambda module, x, y: -y):
        model(**inputs)


def adapt(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def merged_adapter(model, inputs, seed):
    adapted = adapt(model, seed)
    adapted(**inputs)
    return adapted.merge_and_unload().requires_grad_()


def step(model, inputs, seed):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    optimizer.zero_grad()
    logits(model, inputs).sin().mean().backward()
    optimizer.step()


def loaded(model, inputs, seed):
    model.load_state_dict({k: 0.9 * x for k, x in model.state_dict().items()}, assign=seed % 2)


CHANGES = [hook, passing_hook, merged_adapter, step, loaded, lambda m, *_: copy.deepcopy(m)]


def logits(model, inputs):
    real = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
    found = model(**inputs, **{"use_cache": False} if model.can_generate() else {}).logits
    return found[real] if found.dim() == 3 else found


def in_a_thread(model, inputs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(logits, model, inputs).result()


def compiled(model, inputs):
    torch.compiler.reset()
    return torch.compile(logits, backend="eager")(model, inputs)


CALLS = [
    logits,
    torch.no_grad()(logits),
    torch.inference_mode()(logits),
    in_a_thread,
    lambda model, inputs: checkpoint(logits, model, inputs, use_reentrant=False),
    lambda model, inputs: logits(adapt(copy.deepcopy(model), 0), inputs),
]


def results(call, model, inputs):
    y = call(model, inputs)
    weights = [x for x in model.parameters() if x.requires_grad] if y.requires_grad else []
    return y, weights and torch.autograd.grad(y.sin().mean(), weights, materialize_grads=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(24))
def test_drawn_changes_and_calls(seed):
    rng = random.Random(seed)
    plain, inputs = draw(rng.choice(["bert", "mpnet", "llama", "t5", "bart"]), seed, "right")
    model = copy.deepcopy(plain)
    handle = accelerate(model, skip_padding=rng.random() < 0.5)
    with use_backend("native"):
        logits(model, inputs)
        assert "our own layers in its place (calls" in str(handle)
        for change, call in zip(rng.sample(CHANGES, 3), rng.sample(CALLS, 3), strict=True):
            plain, model = (change(x, inputs, seed) or x for x in (plain, model))
            found, expected = (results(call, x, inputs) for x in (model, plain))
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.slow
def test_a_compiler_between_calls():
    plain, inputs = draw("bert", 0)
    handle = accelerate(model := copy.deepcopy(plain))
    for call in logits, compiled, logits:
        found, expected = results(call, model, inputs), results(logits, plain, inputs)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert "our own layers in its place (calls: 2)" in str(handle)
