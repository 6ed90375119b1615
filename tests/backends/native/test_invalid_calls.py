"""A drawn call with one spoilt argument is refused by name, before any kernel runs."""

import pytest
import torch
from backends.native.drawing import percent_of_calls
from backends.native.harness import KERNELS, guarded, running_on
from backends.native.valid_calls import delta_calls, gathered_calls, linear_calls, softmax_calls
from hypothesis import assume, given
from hypothesis import strategies as st


def resized(x, axis, size):
    shape = list(x.shape)
    shape[axis] = size
    return x.new_zeros(()).expand(shape)


# An axis of 1 may broadcast, and the drawn sizes are small: these fit no other argument.
TENSOR_FAULTS = {
    "one axis too many": lambda x: x[..., None, None, None, None],
    "no axes": lambda x: x.new_zeros(()),
    "a long first axis": lambda x: resized(x, 0, 1009),
    "a huge first axis": lambda x: resized(x, 0, 2**33),
    "complex": lambda x: x.to(torch.complex64),
    "bytes": lambda x: torch.zeros_like(x, dtype=torch.uint8),
    "8-bit floats": lambda x: x.to(torch.float8_e5m2),
    "another device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "a list": lambda x: x.tolist(),
    "an array": lambda x: x.double().numpy(),
}


def with_entry(x, index, value):
    x = x.contiguous().clone()
    x.view(-1)[index] = value
    return x


def bad_values(name, x, arguments):
    """Values of this argument that are wrong for the call, whatever else it holds."""
    length, keys = arguments["q"].shape[1], arguments["k"].shape[1]
    match name:
        case "cu_seqlens" if x is not None:
            inner = [[0, cut, length] for cut in (-1, length + 1, 2**40, -(2**63))]
            ends = [[-1, length], [1, length + 1], [0, length + 1], [0, length - 1], [length], []]
            return [torch.tensor(bounds, dtype=torch.int64) for bounds in inner + ends]
        case "indices" if x.numel():
            return [with_entry(x, -1, position) for position in (keys, 2**32, 2**63 - 1)]
        case "log_decay" if x is not None and x.numel():
            return [with_entry(x, -1, 0.5), with_entry(with_entry(x, 0, torch.nan), -1, torch.inf)]
        case "v" | "beta" | "key_mask" | "groups" if x is not None:
            return [resized(x, 1, x.shape[1] + 1), resized(x, 1, x.shape[1] + 2**32)]
        case "mask" if x is not None:
            return [resized(x, -1, keys + 2), resized(x, -2, length + 2), x.new_zeros(1, 1, 1)]
        case "state" if isinstance(x, tuple):
            return [x[0], x[:1], x[::-1], (*x, x[1]), (x[0], None)]
        case "state" if x is not None:
            return [(x, x), resized(x, 3, x.shape[3] + 1)]
    return {
        "window": [(-1, 0), (0, -1), 3, (1,), (1, 2, 3), (1.5, 2), (None, 1), "ab"],
        "offset": [0.5, None, "1"],
        "dropout": [-0.1, 1.5, float("nan"), float("inf")],
        "feature_map": ["relu", "", torch.relu],
    }.get(name, [])


def assert_refused(case, name, value):
    for kernels in KERNELS[0], KERNELS[-1]:
        refusal = pytest.raises((TypeError, ValueError), match=rf"\b{name}\b")
        with running_on(kernels), guarded() as ran, refusal:
            case.function(**case.arguments | {name: value})
        assert not ran


calls = softmax_calls() | gathered_calls() | linear_calls() | delta_calls()


@percent_of_calls(12)
@given(calls, st.data())
def test_a_tensor_of_the_wrong_kind_or_size(case, data):
    tensors = [name for name, x in case.arguments.items() if name == "state" or torch.is_tensor(x)]
    name = data.draw(st.sampled_from([x for x in tensors if case.arguments[x] is not None]))
    fault = data.draw(st.sampled_from(list(TENSOR_FAULTS)))
    x, spoil = case.arguments[name], TENSOR_FAULTS[fault]
    # The others are held against q, so it is one of them that the error would name.
    assume(name != "q" or not fault.endswith(("first axis", "device")))
    # A batch of 1 grows to that of the keys or values, and then another argument is at fault.
    assume(name not in ("k", "v") or len(x) != 1 or not fault.endswith("first axis"))
    assume(name != "cu_seqlens" or not fault.endswith("first axis"))
    assert_refused(case, name, (x[0], spoil(x[1])) if isinstance(x, tuple) else spoil(x))


@percent_of_calls(12)
@given(calls, st.data())
def test_a_wrong_length_index_or_option(case, data):
    choices = {name: bad_values(name, x, case.arguments) for name, x in case.arguments.items()}
    name = data.draw(st.sampled_from([name for name in choices if choices[name]]))
    value = choices[name][data.draw(st.sampled_from(range(len(choices[name]))))]
    assert_refused(case, name, value)
