"""A call that is like an earlier one skips its checks, and nobody can tell."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from backends.native.harness import guarded, spying
from oracles import random_qkv
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

plainly = softmax_attention.__wrapped__
assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)
X = torch.linspace(-1, 1, 192).view(2, 3, 4, 8)


def last_kernel(action):
    names = []
    with spying(lambda kernel, _: names.append(kernel)):
        action()
    return names[-1]


def learn(*args, **options):
    """Repeats the call until it is replayed, and tells whether it is."""
    for _ in range(4):
        softmax_attention(*args, **options)
    return last_kernel(lambda: softmax_attention(*args, **options)) == "replay"


def replayable(dtype):
    return [
        {},
        {"causal": True, "offset": 11, "window": (9, 2), "scale": 0.3, "softcap": 2},
        {"mask": torch.randn(1, 20), "key_mask": torch.rand(1, 20) < 0.7, "return_lse": True},
        {"mask": torch.rand(2, 1, 1, 20) < 0.7, "sinks": torch.randn(4), "alibi": torch.rand(4)},
        {"v": torch.randn(1, 2, 20, 16, dtype=dtype).transpose(1, 2)[..., 3:]},
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("number", range(len(replayable(torch.float32))))
def test_a_replay_gives_the_same_bits_on_other_tensors(number, length, dtype):
    first, second = (
        random_qkv(2, length, 20, 4, 2, 8, 8, dtype) | replayable(dtype)[number] for _ in range(2)
    )
    assert learn(**first)
    with guarded() as ran:
        results = softmax_attention(**first), softmax_attention(**second)
    assert ran == 2 * ["replay"]
    assert_same_bits(results, (plainly(**first), plainly(**second)))


def test_a_recording_made_on_one_tensor_serves_three():
    assert learn(X, X, X)
    q, k, v = torch.randn(3, *X.shape)
    assert_same_bits(softmax_attention(q, k, v), plainly(q, k, v))
    assert_same_bits(softmax_attention(v=v, q=q, k=k), plainly(q, k, v))


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.5},
        {"cu_seqlens": torch.tensor([0, 1, 3])},
        {"mask": torch.zeros(3, 3, dtype=torch.float64)},
        {"scale": torch.tensor(0.5)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_replay_where_values_are_drawn_read_or_copied(options):
    assert not learn(X[:1], X[:1], X[:1], **options)


def test_what_differs_from_a_recorded_call_is_still_noticed():
    options = {"offset": 1, "window": (1, 1)}
    assert learn(X, X, X, **options)
    attend = partial(softmax_attention, X, X, **options)
    for v in X.mT.contiguous().mT, torch._neg_view(X), torch._efficientzerotensor(X.shape):
        assert_same_bits(attend(v), plainly(X, X, v, **options))
    assert attend(X.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert [attend(X).dtype for _ in range(4)] == 4 * [torch.bfloat16]
    with use_backend("portable"), guarded() as ran:
        attend(X)
    assert not ran
    for v, wrong in (X.half(), {}), (X.to_sparse(), {}), (X, {"offset": 1.0}):
        with pytest.raises(TypeError):
            attend(v, **wrong)
    with pytest.raises(TypeError, match="window"):
        attend(X, window=(1.0, 1))
    with pytest.raises(ValueError, match="meta"):
        attend(X.to("meta"))


def test_observers_see_the_whole_call():
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    assert learn(X, X, X)
    with Watching():
        assert last_kernel(lambda: softmax_attention(X, X, X)) != "replay"
    with FlopCounterMode(display=False) as counter:
        softmax_attention(X, X, X)
    assert counter.get_total_flops()


def test_python_threads_share_a_recording():
    inputs = [torch.randn(3, 1, 17, 2, 8).unbind() for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda qkv: softmax_attention(*qkv), inputs))
    assert_same_bits(found, [plainly(*qkv) for qkv in inputs])


def test_a_compiler_traces_past_the_recordings():
    assert learn(X, X, X, causal=True)
    compiled = torch.compile(softmax_attention, backend="eager", fullgraph=True)
    assert_same_bits(compiled(X, X, -X, causal=True), plainly(X, X, -X, causal=True))


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("attend", [linear_attention, delta_attention])
def test_the_scans_are_replayed_too(attend, length):
    def arguments():
        own = {"beta": torch.rand(2, length, 2)} if attend is delta_attention else {"causal": True}
        return random_qkv(2, length, length, 4, 2, 8, 8, torch.float32) | own

    for _ in range(4):
        attend(**arguments())
    last = arguments()
    assert last_kernel(lambda: attend(**last)) == "replay"
    assert_same_bits(attend(**last), attend.__wrapped__(**last))


def test_a_call_repeated_in_a_row_is_still_told_from_others():
    x, other = torch.randn(2, 2, 5, 4, 4)
    for _ in range(6):
        softmax_attention(x, x, x, causal=True)
    for q, options in [
        (other, {"causal": True}),
        (other, {"causal": False}),
        (other, {}),
        (other.mT, {"causal": True}),
        (other._neg_view(), {"causal": True}),
    ]:
        assert_same_bits(softmax_attention(q, x, x, **options), plainly(q, x, x, **options))
    with torch.autocast("cpu"):
        assert softmax_attention(x, x, x, causal=True).dtype == torch.bfloat16
    assert softmax_attention(other.requires_grad_(), x, x, causal=True).requires_grad
