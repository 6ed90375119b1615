"""What holds for symbols holds for all their values, as torch computes with them."""

import operator
from itertools import product
from math import prod

import pytest
import torch

from fast_transformers._replay._operations import Unrecordable
from fast_transformers._replay._sizes import LARGEST, Size, value
from fast_transformers._replay._views import RULES, NeedsCopy, View

N, L = Size("N"), Size("L")


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_comparison_is_answered_only_if_it_is_always_so(name):
    compare, answered = getattr(operator, name), 0
    for a, b in product([N, L, 3 * L, N * L], [0, 1, 2, 32, 1 << 50, N, L, L * N]):
        try:
            answer = compare(a, b)
        except Unrecordable:
            continue
        answered += 1
        for batch, length in product([1, 2, 32, LARGEST], [2, 3, 32, LARGEST]):
            assert compare(*(value(x, {"N": batch, "L": length}) for x in (a, b))) == answer
    assert 10 < answered < 32


@pytest.mark.parametrize(
    "leak", [int, float, range, lambda x: x - 1, lambda x: x // 2, [0].__mul__]
)
def test_no_number_can_be_had(leak):
    with pytest.raises(Unrecordable):
        leak(L)


VIEWS = [
    [("reshape", -1, 12)],
    [("flatten", 1), ("unflatten", 1, (-1, 4)), ("transpose", 0, 2)],
    [("unflatten", -1, (3, 2, -1)), ("select", -3, 1), ("flatten", 2), ("flatten", 0, 1)],
    [("__getitem__", (..., None, slice(2, -3))), ("expand", 2, -1, -1, 5, -1)],
    [("narrow", 2, 4, 1), ("squeeze", 2), ("unsqueeze", 0)],
]


@pytest.mark.parametrize("steps", VIEWS)
@pytest.mark.parametrize(("batch", "length"), [(1, 2), (3, 12)])
def test_views_are_those_of_torch(steps, batch, length):
    memory, values = torch.arange(batch * length * 12), {"N": batch, "L": length}
    x, view = memory.view(batch, length, 12), View.dense((N, L, 12))
    for name, *args in steps:
        x, view = getattr(x, name)(*args), RULES[name](view, *args)
    shape, strides = ([value(size, values) for size in part] for part in view[:2])
    assert torch.equal(memory.as_strided(shape, strides, view.offset), x)
    assert value(prod(view.shape), values) == x.numel()


def test_what_is_a_view_only_for_some_sizes_is_copied():
    with pytest.raises(NeedsCopy):
        View.dense((1, L)).expand(N, L).reshape(-1)
