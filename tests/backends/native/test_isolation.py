"""Changing one sample, one packed sequence or any padding changes no other output or gradient."""

import pytest
import torch
from backends.native import isolation
from backends.native.harness import BUILDS, running_on
from backends.native.isolation import RULES, assert_isolated, padding_of, real_tokens
from model_helpers import CAUSAL_TYPES, WIDTH, encoder

from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask
from fast_transformers.utils import to_recurrent

rules = pytest.mark.parametrize("rule", RULES)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
TYPES = list(AttentionRegistry.keys)  # Before any test registers its own.
MASKED_TYPES = ["full", "local", "conditional-full", "exact-topk"]
LENGTH = 24


@rules
@dtypes
def test_samples(kernels, rule, dtype):
    for length in 1, 70:
        isolation.check_samples(rule, length, dtype)


@rules
@dtypes
def test_packed_sequences(kernels, rule, dtype):
    for lengths in [3, 1, 70, 2, 0, 67, 1, 5, 9], torch.randint(1, 40, (5,)).tolist():
        isolation.check_packing(rule, lengths, dtype)


@rules
def test_packed_sequences_that_threads_share(rule):
    with running_on(BUILDS[-1], threads=8):
        isolation.check_packing(rule, [301, 603, 130], torch.float32, [torch.nan])


@rules
@dtypes
def test_padding(kernels, rule, dtype):
    for length in 4, 70:
        isolation.check_padding(rule, length, dtype)


@dtypes
@pytest.mark.parametrize("form", ["keys", "pairs", "heads", "float"])
def test_padding_in_a_mask(kernels, form, dtype):
    for length in 4, 70:
        real = real_tokens(length)
        keys = real[:, None, None]
        mask = {
            "keys": keys,
            "pairs": keys & keys.mT,
            "heads": keys & (torch.rand(3, 2, length, length) < 0.7),
            "float": torch.randn(length, length).masked_fill(~keys, -torch.inf),
        }[form]
        call = isolation.draw("full", 3, length, 3, dtype, "cpu", mask=mask)
        assert_isolated(*call, padding_of(real), ignored=True)


@dtypes
@pytest.mark.parametrize("build", BUILDS)
def test_native_kernels_keep_apart_what_a_mask_keeps_apart(build, dtype):
    owner = torch.randint(2, (70,)).bool()
    call = isolation.draw("full", 1, 70, 1, dtype, "cpu", mask=owner[:, None] == owner)
    with running_on(build):
        assert_isolated(*call, lambda name: owner[None], [torch.nan, torch.inf, -7.0])


def layer_of(kind, rotary):
    """An AttentionLayer, of a size at which the approximate types do approximate."""
    options = {"clusters": 3, "topk": 4, "chunk_size": 4, "length_limit": 8, "bits": 8}
    options |= {"query_dimensions": 4, "max_sequence_length": LENGTH, "rotary": rotary}
    kind = "conditional-full:linear" if kind == "conditional-full" else kind
    return encoder(kind, n_layers=1, **options).layers[0].attention


def inputs():
    return {name: torch.randn(3, LENGTH, WIDTH) for name in "qkv"}


def padding_forms():
    """Which tokens are real, and a mask that says so."""
    lengths, real = LengthMask(torch.tensor([LENGTH, 5, 17])), real_tokens(LENGTH)
    return {
        "lengths": (lengths.bool_matrix, lengths),
        "holes": (real, FullMask(real)),
        "tensor": (real, real),
    }


def causal_mask_for(kind):
    return TriangularCausalMask(LENGTH) if "causal" in kind else None


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.sampled(2)
def test_samples_in_a_layer(backend, kind, rotary):
    layer, others = layer_of(kind, rotary), torch.tensor([True, False, True])
    for _, mask in (None, None), *padding_forms().values():

        def attend(q, k, v, mask=mask):
            return layer(q, k, v, causal_mask_for(kind), mask, mask)

        assert_isolated(attend, inputs(), lambda name: others, [torch.nan, -7.0])


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.sampled(2)
def test_padding_in_a_layer(backend, kind, rotary):
    layer = layer_of(kind, rotary)
    for real, mask in padding_forms().values():

        def attend(q, k, v, mask=mask):
            return layer(q, k, v, causal_mask_for(kind), mask, mask)

        assert_isolated(attend, inputs(), padding_of(real), [torch.nan, -7.0], ignored=True)


@pytest.mark.parametrize("kind", MASKED_TYPES)
def test_padding_in_a_mask_per_sample(backend, kind):
    layer, real = layer_of(kind, False), real_tokens(LENGTH)
    if kind == "conditional-full":
        layer.inner_attention.length_limit = LENGTH
    mask = real[:, None] & (torch.rand(3, LENGTH, LENGTH) < 0.8)

    def attend(q, k, v):
        return layer(q, k, v, mask)

    assert_isolated(attend, inputs(), padding_of(real), [torch.nan, -7.0], ignored=True)


@pytest.mark.parametrize("kind", CAUSAL_TYPES)
def test_padding_in_a_prompt(backend, kind):
    """Neither the prompt's outputs nor the step after it notice."""
    stack, token = to_recurrent(encoder(kind, rotary=True)), torch.randn(3, WIDTH)
    twin = stack.layers[0].attention
    for real, mask in padding_forms().values():

        def generate(x, mask=mask):
            y, state = twin.prefill(x, x, x, length_mask=mask)
            with torch.no_grad():  # Norms give NaN gradients for NaN rows, whatever the loss.
                stacked = stack(token, state=stack.prefill(x, length_mask=mask)[1])[0]
            return y, twin(token, token, token, state=state)[0] + stacked

        tensors = {"x": torch.randn(3, LENGTH, WIDTH)}
        assert_isolated(generate, tensors, padding_of(real), [torch.nan, -7.0], ignored=True)
