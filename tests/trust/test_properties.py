"""Drawn calls match the float64 oracle, forward and backward, on every set of kernels."""

from hypothesis import given
from trust.drawing import percent_of_calls
from trust.valid_calls import delta_calls, gathered_calls, linear_calls, softmax_calls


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
