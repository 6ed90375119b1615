"""Soft-capping, sinks, ALiBi and the log-sum-exp in the portable back end."""

from functools import partial

import oracles
import pytest
import torch
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.functional import softmax_attention
from fast_transformers.functional.softmax import softmax_weights

check = partial(oracles.assert_matches, softmax_attention, oracles.softmax_attention)
OPTIONS = {
    "softcap": 0.7,
    "sinks": torch.tensor([0.5, -torch.inf, 3.0, -1.0]),
    "alibi": torch.tensor([0.5, 0.25, 0.0, 0.01]),
    "return_lse": True,
}


@pytest.fixture(autouse=True)
def portable():
    with use_backend("portable"):
        yield


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), OPTIONS], ids="+".join)
@pytest.mark.parametrize(
    ("sizes", "restrictions"),
    [
        ((2, 40, 50), {"causal": True, "offset": -3, "mask": torch.linspace(-2, 2, 50)[None]}),
        ((2, 90, 99), {"window": (5, 2), "offset": 9, "key_mask": torch.arange(99)[None] > 20}),
        ((1, 70, 70), {"cu_seqlens": torch.tensor([0, 1, 1, 40, 70])}),
        ((2, 3, 0), {}),
        ((2, 0, 3), {}),
    ],
)
def test_against_the_oracle(names, sizes, restrictions):
    check(**random_qkv(*sizes, 4, 2, 8, 5), **restrictions, **{x: OPTIONS[x] for x in names})


def test_a_gradient_through_the_lse_alone():
    def lse_of(function):
        return lambda **arguments: function(**arguments)[1].contiguous()

    pair = lse_of(softmax_attention), lse_of(oracles.softmax_attention)
    oracles.assert_matches(*pair, **random_qkv(2, 9, 9, 4, 2, 4, 4), **OPTIONS)


def test_weights_times_values_is_the_output():
    q, k, v = random_qkv(2, 9, 12, 4, 4, 4, 4).values()
    options = {x: OPTIONS[x] for x in ("softcap", "sinks", "alibi")} | {"offset": 3}
    averaged = torch.einsum("nhls,nshd->nlhd", softmax_weights(q, k, **options), v)
    torch.testing.assert_close(averaged, softmax_attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("softcap", 0),
        ("softcap", torch.nan),
        ("softcap", "30"),
        ("sinks", torch.zeros(2)),
        ("sinks", [0.0] * 4),
        ("alibi", torch.zeros(1, 4)),
        ("alibi", torch.zeros(4, requires_grad=True)),
        ("return_lse", "no"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        softmax_attention(**random_qkv(1, 3, 3, 4, 2, 4, 4), **{name: value})
