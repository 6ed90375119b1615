"""A kernel differentiates once. Under create_graph=True the portable form takes over."""

import oracles
import pytest
import torch
from backends.native.examples import OPERATORS, example
from oracles import random_qkv

from fast_transformers.functional import delta_attention, linear_attention, softmax_attention


def gradients_of(function):
    """The function from the inputs to the gradients of Σ sin(results), itself differentiable."""

    def gradients(**arguments):
        loss = sum(x.sin().sum() for x in oracles.leaves(function(**arguments)))
        tensors = oracles.leaves([x for x in arguments.values() if not isinstance(x, bool)])
        found = torch.autograd.grad(
            loss, [x for x in tensors if x.requires_grad], create_graph=True
        )
        return [x.contiguous() for x in found]

    return gradients


@pytest.mark.parametrize("rule", ["softmax", "global", "gated", "delta"])
def test_second_derivatives_match_the_oracle(rule, backend):
    arguments = random_qkv(2, 19, 19, 2, 1, 5, 3) | {"key_mask": torch.rand(2, 19) < 0.8}
    arguments["key_mask"][:, 0] = False
    memory, key_sum = torch.randn(2, 1, 5, 3), torch.rand(2, 1, 5) + 0.5
    if rule == "softmax":
        function = softmax_attention
        arguments |= {"mask": torch.randn(19, 19), "causal": True}
    elif rule == "delta":
        function = delta_attention
        arguments |= {"beta": torch.rand(2, 19, 1), "log_decay": -torch.rand(2, 19, 1)}
        arguments |= {"state": memory, "return_state": True, "normalize_qk": True}
    else:
        function = linear_attention
        arguments |= {"state": (memory, key_sum), "return_state": True}
    if rule == "gated":
        arguments |= {"log_decay": -torch.rand(2, 19, 1, 5), "causal": True}
    oracle = getattr(oracles, function.__name__)
    oracles.assert_matches(gradients_of(function), gradients_of(oracle), **arguments)


@pytest.mark.parametrize("operator", OPERATORS)
def test_second_derivatives_match_finite_differences(operator):
    function, tensors = example(operator, 5, torch.float64, width=3)
    assert torch.autograd.gradgradcheck(
        lambda *values: function(**dict(zip(tensors, values, strict=True))),
        [x.requires_grad_() for x in tensors.values()],
        fast_mode=True,
    )


def test_a_differentiable_gradient_replays_the_kernels_dropout(kernels):
    inputs = [x.requires_grad_() for x in random_qkv(2, 70, 70, 2, 1, 8, 8).values()]
    loss = softmax_attention(*inputs, dropout=0.4).square().sum()
    once = torch.autograd.grad(loss, inputs, retain_graph=True)
    again = torch.autograd.grad(loss, inputs, create_graph=True)
    assert all(x.requires_grad for x in again)
    torch.testing.assert_close(again, once)


@pytest.mark.parametrize("attend", [softmax_attention, linear_attention])
def test_one_tensor_as_queries_keys_and_values(attend, backend):
    def self_attention(function):
        return gradients_of(lambda q: function(q, q, q, causal=True))

    oracle = getattr(oracles, attend.__name__)
    oracles.assert_matches(
        self_attention(attend), self_attention(oracle), q=torch.randn(1, 9, 2, 4)
    )
