"""Results repeat bit for bit, whichever thread or process asks for them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from backends.native.examples import OPERATORS, example
from oracles import evaluate
from torch.utils.data import DataLoader

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention
from fast_transformers.functional.selection import hamming_kmeans, hash_bits, top_keys

assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("operator", OPERATORS)
def test_repeats_for_a_seed_and_thread_count(operator, kernels, threads):
    threads(3)
    function, tensors = example(operator, 150 if kernels == "portable" else 800, width=16)
    if "mask" in tensors:  # Every query adds to the gradient of this one row.
        function, tensors["mask"] = partial(function, dropout=0.2), tensors["mask"][:1]

    def run():
        torch.manual_seed(1)
        return evaluate(function, tensors)

    first = run()
    for _ in range(2):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("rule", ["global", "causal", "delta"])
def test_heads_handed_to_an_idle_thread_give_the_same_bits(rule, threads):
    """Four heads make two tasks of two, so the third thread idles until it is given one."""
    q, k, v = torch.randn(3, 1, 3000, 4, 32).unbind()
    attend = partial(linear_attention, causal=rule == "causal")
    if rule == "delta":
        attend = partial(delta_attention, beta=torch.rand(1, 3000, 4), normalize_qk=True)

    def run(count):
        threads(count)
        with use_backend("native"):
            return attend(q, k, v, return_state=True)

    alone = run(1)
    for _ in range(5):
        assert_same_bits(run(3), alone)


def test_selections_repeat_at_any_thread_count(kernels, threads):
    x, planes = torch.randint(-2, 3, (1, 500, 3, 16)).float(), torch.randint(-2, 3, (32, 17))

    def run(count):
        threads(count)
        torch.manual_seed(1)
        hashes = hash_bits(x, planes.float()).mT
        clusters = hamming_kmeans(hashes, None, hashes[..., :20], iterations=3, bits=32)
        return hashes, clusters, top_keys(x, x, 5)

    assert_same_bits(run(3), run(1))


def test_python_threads_do_not_disturb_one_another(threads):
    threads(2)

    def run(call):
        with use_backend("native"):
            return evaluate(*call)

    calls = [example(name, length) for length in (3, 520) for name in OPERATORS]
    alone = [run(call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(run, calls * 2)), alone * 2)


def attend(operator):
    torch.manual_seed(2)
    function, tensors = example(operator, 520)
    with use_backend("native"):
        return function(**tensors)


@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="no fork")
def test_loader_workers_forked_after_the_parent_used_threads(threads):
    threads(1)  # As in a worker.
    expected = [attend(operator) for operator in OPERATORS]
    threads(2)
    attend("softmax")
    loader = DataLoader(
        OPERATORS,
        batch_size=None,
        collate_fn=attend,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,  # A child that waits for its parent's threads would wait for ever.
    )
    assert_same_bits(list(loader), expected)


@pytest.mark.parametrize("flushing", [False, True])
def test_floating_point_mode_is_put_back_on_every_thread(flushing, kernels, threads):
    """The kernels flush subnormal numbers to zero while they run, on torch's own threads."""
    threads(3)
    subnormals = torch.ones(1 << 18, dtype=torch.int32).view(torch.float32)

    def flushed():
        return (subnormals * 2).view(torch.int32) == 0

    assert not flushed().any()
    try:
        torch.set_flush_denormal(flushing)
        before = flushed()
        for operator in "softmax", "causal":
            evaluate(*example(operator, 800))
        assert torch.equal(flushed(), before)
    finally:
        torch.set_flush_denormal(False)
