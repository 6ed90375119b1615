"""Drawn calls match the float64 oracle, forward and backward, on every set of kernels."""

import torch
from backends.native.drawing import percent_of_calls
from backends.native.valid_calls import delta_calls, gathered_calls, linear_calls, softmax_calls
from hypothesis import given
from hypothesis import strategies as st


@percent_of_calls(20)
@given(softmax_calls())
def test_softmax(case):
    case.check()


@percent_of_calls(8)
@given(gathered_calls())
def test_gathered_keys(case):
    case.check()


@percent_of_calls(18)
@given(linear_calls())
def test_linear(case):
    case.check()


@percent_of_calls(9)
@given(delta_calls())
def test_delta(case):
    case.check()


@percent_of_calls(2)
@given(softmax_calls(long=True) | gathered_calls(long=True))
def test_long_softmax_on_several_threads(case):
    case.check()


@percent_of_calls(2)
@given(linear_calls(long=True))
def test_long_linear_on_several_threads(case):
    case.check()


@percent_of_calls(1)
@given(delta_calls(long=True))
def test_long_delta_on_several_threads(case):
    case.check()


@percent_of_calls(5)
@given(softmax_calls() | gathered_calls() | linear_calls() | delta_calls(), st.data())
def test_views_whose_memory_holds_the_opposite_sign(case, data):
    """Such as `z.conj().imag`."""

    def disguise(x):
        if isinstance(x, tuple):
            return tuple(map(disguise, x))
        signed = torch.is_tensor(x) and x.dtype != torch.bool
        return torch._neg_view(-x) if signed and data.draw(st.booleans()) else x

    case.arguments = {name: disguise(x) for name, x in case.arguments.items()}
    case.cotangents = [disguise(x) for x in case.cotangents]
    case.check()
