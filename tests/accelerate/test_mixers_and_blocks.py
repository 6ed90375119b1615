"""The scans and the small modules of transformers give on our kernels what they gave."""

from contextlib import nullcontext

import pytest
import torch
from integrations.huggingface import tiny
from integrations.huggingface.tiny import assert_close, batch, build, generate
from transformers.models.llama import modeling_llama

from fast_transformers import accelerate, use_backend
from fast_transformers.functional import dense

KERNELS = {"mamba": "selective_scan", "jamba": "selective_scan", "lfm2": "convolution"}
KERNELS |= dict.fromkeys(["mamba2", "bamba", "kimi_linear"], "scan")


@pytest.mark.parametrize("family", KERNELS)
def test_prompt_step_and_training(family, launched):
    model, inputs = build(family), batch("left", length=20)
    real = inputs["attention_mask"].bool()

    def results():
        trained = tiny.gradients(model.train(), inputs)
        return trained, model.eval()(**inputs).logits[real], generate(model, inputs)

    expected = results()
    with accelerate(model):
        assert_close(results(), expected)
    assert {KERNELS[family], f"{KERNELS[family]}_backward", "convolution"} <= set(launched)


@pytest.mark.parametrize("family", KERNELS)
def test_packed_sequences_stay_apart(family, backend):
    model, tokens = build(family), batch()["input_ids"]
    expected = model(tokens.view(4, 5)).logits.view(2, 10, -1)
    with accelerate(model):
        found = model(tokens, seq_idx=torch.arange(10)[None] // 5, use_cache=False).logits
    assert_close(found, expected)


def test_a_checkpointed_layer_remembers_packing_that_nobody_hands_on():
    model, tokens = build("mamba").train(), batch()["input_ids"]
    weights = list(model.parameters())
    expected = torch.autograd.grad(model(tokens.view(4, 5)).logits.square().mean(), weights)
    model.gradient_checkpointing_enable()
    with accelerate(model):
        loss = model(tokens, seq_idx=torch.arange(10)[None] // 5).logits.square().mean()
        assert_close(torch.autograd.grad(loss, weights), expected)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama", "modernbert"])
def test_blocks_are_fused(family, gradients, launched, monkeypatch, routes_alone):
    monkeypatch.setattr(dense, "SMALLEST_TRAINED", 1)
    model, inputs = build(family), batch("right")
    for name, x in model.named_parameters():
        x.data += 0.1 * torch.randn_like(x) * (x.dim() == 1 or "norm" in name)
    run = (lambda: tiny.gradients(model, inputs)) if gradients else lambda: model(**inputs).logits
    with nullcontext() if gradients else torch.no_grad():
        expected = run()
        with accelerate(model) as handle, use_backend("native"):
            assert_close(run(), expected)
    assert "fused block (calls" in str(handle) and "norm" in launched
    assert ("rotate" in launched) == (family != "bert")


@torch.no_grad()
def test_a_hook_or_a_patch_inside_a_block_runs(monkeypatch):
    model, inputs = build("llama"), batch()
    changes = [
        lambda: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *x: 2 * x[2]),
        lambda: model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *x: -x[2]),
        lambda: monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *x: x[:2]),
    ]
    for change in changes:
        with accelerate(model):
            change()
            found = model(**inputs).logits
        assert_close(found, model(**inputs).logits)
