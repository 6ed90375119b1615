"""Results recorded from Idiap's library, which both CPU back ends must reproduce.

A case holds options, weights, inputs, and the outputs and gradients that the original gave in
float32. Only real (unpadded) rows are compared.
"""

import importlib
from pathlib import Path

import pytest
import torch

from fast_transformers.attention import FullAttention
from fast_transformers.masking import FullMask, LengthMask, TriangularCausalMask

CASES = torch.load(Path(__file__).with_name("cases.pt"), weights_only=True)
TOLERANCE = 2e-4  # The largest absolute error, over the largest expected magnitude.


def public(path):
    module, name = f"fast_transformers.{path}".rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def build(case):
    kind, options = case["kind"], dict(case["options"])
    if kind == "classic":
        return public(case["target"])(**options)
    if kind == "layer":
        inner = FullAttention()
        return public(case["target"])(inner, *options["positional"])
    if "feature_map" in options:
        name, arguments = options["feature_map"]
        options["feature_map"] = public(f"feature_maps.{name}").factory(**arguments)
    return public(case["target"]).from_dictionary(options).get()


def length_mask(lengths, x):
    return LengthMask(lengths, max_len=x.shape[1])


def real_rows(y, lengths):
    return y[torch.arange(y.shape[1]) < lengths[:, None]]


def causal_mask(x):
    return TriangularCausalMask(x.shape[1])


def flatten(nested):
    if torch.is_tensor(nested):
        return [nested]
    return [tensor for part in nested for tensor in flatten(part)]


def run_layer(model, queries, keys, values, allowed, lengths):
    all_queries = FullMask(*queries.shape[:2])
    attn_mask = FullMask(allowed)
    return model(queries, keys, values, attn_mask, all_queries, length_mask(lengths, keys))


def run_encoder(model, x, lengths, causal):
    y = model(x, causal_mask(x) if causal else None, length_mask(lengths, x))
    return real_rows(y, lengths)


def run_decoder(model, x, lengths, memory, memory_lengths):
    y = model(
        x,
        memory,
        x_mask=causal_mask(x),
        x_length_mask=length_mask(lengths, x),
        memory_length_mask=length_mask(memory_lengths, memory),
    )
    return real_rows(y, lengths)


def run_steps(model, x, memory=None, memory_lengths=None):
    context = () if memory is None else (memory, length_mask(memory_lengths, memory))
    state, outputs = None, []
    for token in x.unbind(1):
        y, state = model(token, *context, state=state)
        outputs.append(y)
    return torch.stack(outputs, 1), state


def run_call(function, arguments):
    return function(*arguments)


RUNNERS = {
    "layer": run_layer,
    "encoder": run_encoder,
    "decoder": run_decoder,
    "steps": run_steps,
    "classic": run_call,
    "function": run_call,
}


def results(case):
    """The case's outputs, then the gradients of its first output, if it has any."""
    if case["kind"] == "function":
        model = public(case["target"])
    else:
        model = build(case).eval()
        model.load_state_dict(case["weights"])

    leaves = []

    def fresh(value):
        if isinstance(value, list):
            return [fresh(item) for item in value]
        if torch.is_tensor(value) and value.is_floating_point() and case["gradients"]:
            leaves.append(value.clone().requires_grad_())
            return leaves[-1]
        return value

    inputs = {name: fresh(value) for name, value in case["inputs"].items()}
    outputs = flatten(RUNNERS[case["kind"]](model, **inputs))
    if leaves:
        y = outputs[0]
        cotangent = torch.arange(y.numel(), dtype=y.dtype).sin().view(y.shape)
        outputs += torch.autograd.grad(y, leaves, cotangent)
    return [tensor.detach().clone() for tensor in outputs]


def test_no_case_is_missing():
    assert len({case["name"] for case in CASES}) == 41


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_case(case, backend):
    for got, want in zip(results(case), case["expected"], strict=True):
        tolerance = TOLERANCE * want.abs().max().item() if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
