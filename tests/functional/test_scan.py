from functools import partial

import oracles
import pytest
import torch
from backends.native.harness import KERNELS
from oracles import random_qkv

from fast_transformers.functional import delta_attention, linear_attention

pytestmark = pytest.mark.usefixtures("kernels")
RULES = ["global", "causal", "decayed", "gated", "delta", "decayed delta", "gated delta"]
GATES = {"log_decay", "beta"}


def check(rule, sizes, dtype=torch.float32, *, stateful=False, edit=None, wrap=None, **options):
    arguments = random_qkv(*sizes, dtype) | options
    batch, _, keys, _, heads, width, value_width = sizes
    if "decayed" in rule:
        arguments.setdefault("log_decay", -torch.rand(batch, keys, heads) * 0.3)
    if "gated" in rule:
        arguments.setdefault("log_decay", -torch.rand(batch, keys, heads, width) * 0.3)
    rows = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else batch
    state = torch.randn(rows, heads, width, value_width), torch.rand(rows, heads, width)
    if "delta" in rule:
        pair, state = (delta_attention, oracles.delta_attention), state[0]
        arguments = {"beta": torch.rand(batch, keys, heads), "normalize_qk": True} | arguments
    else:
        pair = linear_attention, oracles.linear_attention
        arguments["causal"] = rule != "global"
    if stateful:
        arguments |= {"state": state, "return_state": True}
    if edit:
        edit(arguments)
    oracles.assert_matches(*(map(wrap, pair) if wrap else pair), **arguments)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 1, 1, 2, 2, 32, 32),
        (1, 3, 3, 1, 1, 1, 1),
        (2, 63, 63, 4, 2, 25, 7),
        (1, 64, 64, 2, 2, 64, 64),
        (1, 65, 65, 1, 1, 5, 325),
        (0, 5, 5, 2, 2, 4, 4),
        (2, 0, 0, 2, 2, 4, 4),
    ],
)
def test_sizes_with_states(rule, sizes):
    check(rule, sizes, stateful=True)


@pytest.mark.parametrize("rule", RULES)
def test_without_states(rule):
    check(rule, (1, 33, 33, 2, 1, 325, 9))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_token(rule, dtype):
    """Grouped heads, gates in the tokens' dtype, and a sample that is padding."""
    key_mask = torch.tensor([[True], [False]])

    def prepare(arguments):
        for name in arguments.keys() & {"k", "v", *GATES}:
            arguments[name] = arguments[name].to(dtype)
            arguments[name][~key_mask] = torch.nan

    for widths, stateful in ((16, 208), True), ((25, 7), True), ((16, 16), False):
        sizes = 2, 1, 1, 6, 2, *widths
        check(rule, sizes, dtype, key_mask=key_mask, stateful=stateful, edit=prepare)


def test_one_token_reads_a_state_of_any_strides_and_leaves_it_alone():
    inputs = random_qkv(2, 1, 1, 2, 2, 16, 16)
    state = torch.randn(2, 2, 16, 16).mT, torch.rand(1, 2, 32)[..., ::2].expand(2, -1, -1)
    before = [x.contiguous() for x in state]
    attend = partial(linear_attention, **inputs, causal=True, return_state=True)
    torch.testing.assert_close(attend(state=state), attend(state=before))
    assert all(map(torch.equal, state, before))


def test_one_query_reads_a_state_without_keys():
    check("global", (2, 1, 0, 4, 2, 16, 16), stateful=True)


@pytest.mark.parametrize("rule", ["global", "causal", "decayed", "gated", "decayed delta"])
def test_one_long_head_on_several_threads(rule, threads):
    threads(3)
    check(rule, (1, 800, 800, 1, 1, 32, 32), stateful=True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("packed", [False, True])
def test_heads_that_one_thread_takes_in_turns(rule, packed, threads):
    threads(1)
    batch = 1 if packed else 2
    options = {"cu_seqlens": torch.tensor([0, 17, 17, 50])} if packed else {}
    key_mask = torch.rand(batch, 50) < 0.8
    check(rule, (batch, 50, 50, 20, 10, 16, 16), key_mask=key_mask, stateful=True, **options)


@pytest.mark.parametrize("kernels", [x for x in KERNELS if x != "portable"], indirect=True)
@pytest.mark.parametrize(
    ("rule", "width"), [("global", 64), ("causal", 64), ("causal", 72), ("gated", 80)]
)
def test_results_large_enough_to_bypass_the_cache(rule, width):
    """A sample alone is small. Rows of 72 floats are whole vectors, but not cache lines."""
    q, k, v, cotangent, gate = torch.randn(5, 2, 1030, 8, width).unbind()
    key_mask = torch.arange(1030) < torch.tensor([[1030], [500]])

    def run(samples):
        inputs = [x[samples].requires_grad_() for x in (q, k, v, -gate.abs())]
        decay = inputs[3] if rule == "gated" else None
        y = linear_attention(
            *inputs[:3], causal=rule != "global", log_decay=decay, key_mask=key_mask[samples]
        )
        return y, *torch.autograd.grad(y, inputs, cotangent[samples], materialize_grads=True)

    alone = [torch.cat(pair) for pair in zip(run([0]), run([1]), strict=True)]
    torch.testing.assert_close(list(run([0, 1])), alone)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(rule, dtype):
    def round_gates(arguments):
        arguments |= {name: arguments[name].to(dtype) for name in arguments.keys() & GATES}

    check(rule, (1, 40, 40, 2, 2, 25, 16), dtype, stateful=True, edit=round_gates)


@pytest.mark.parametrize("rule", ["global", "causal"])
@pytest.mark.parametrize("keys", [0, 2, 90])
def test_more_or_fewer_keys_than_queries(rule, keys):
    check(rule, (2, 40, keys, 2, 2, 8, 8))


@pytest.mark.parametrize("rule", ["global", "causal", "decayed", "gated"])
def test_raw_features_without_normaliser(rule):
    check(rule, (1, 40, 40, 2, 2, 8, 8), feature_map=None, normalize=False, stateful=True)


def test_delta_with_raw_keys_and_a_scale():
    keys = torch.randn(1, 40, 2, 8) / 3
    check("delta", (1, 40, 40, 2, 2, 8, 8), k=keys, normalize_qk=False, scale=0.5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stateful", [False, True])
def test_padding_is_never_read(rule, stateful):
    key_mask = torch.rand(3, 70) < 0.6
    key_mask[1, :40] = key_mask[2] = False

    def poison(arguments):
        for name in arguments.keys() & {"k", "v", *GATES}:
            arguments[name][~key_mask] = torch.nan

    check(rule, (3, 70, 70, 2, 2, 8, 8), key_mask=key_mask, stateful=stateful, edit=poison)


@pytest.mark.parametrize("rule", RULES)
def test_whole_chunks_of_padding_and_of_queries_without_a_gradient(rule):
    """Each comes first, last and in the middle, both with the other and without."""
    position = torch.arange(330)
    key_mask = (position // 70 % 2 == 1)[None]
    weight = (position // 110 == 1) | (position // 40 == 1)

    def silenced(attend):
        def run(**arguments):
            y, state = attend(**arguments)
            return y * weight[:, None, None], state

        return run

    check(rule, (1, 330, 330, 2, 1, 8, 8), key_mask=key_mask, stateful=True, wrap=silenced)


def test_a_decay_that_is_not_learned():
    decay = -torch.rand(1, 70, 2) * 0.3
    check("causal", (1, 70, 70, 4, 2, 20, 9), stateful=True, wrap=partial(partial, log_decay=decay))


@pytest.mark.parametrize("rule", RULES)
def test_packed_sequences(rule):
    cu_seqlens = torch.tensor([0, 1, 1, 40, 45, 80])
    check(rule, (1, 80, 80, 2, 1, 8, 8), cu_seqlens=cu_seqlens, stateful=True)


@pytest.mark.parametrize("rule", ["decayed", "gated", "decayed delta", "gated delta"])
@pytest.mark.parametrize("strength", [-20.0, -torch.inf])
def test_strong_decay_among_weak(rule, strength):
    def strengthen(arguments):
        arguments["log_decay"][torch.rand_like(arguments["log_decay"]) < 0.5] = strength

    check(rule, (1, 70, 70, 2, 2, 8, 8), stateful=True, edit=strengthen)


@pytest.mark.parametrize("shape", [(1, 70, 2), (1, 70, 2, 8)])
def test_gradient_of_a_strong_decay_is_right_though_tiny(shape):
    oracles.assert_matches(
        linear_attention,
        oracles.linear_attention,
        floor=0.0,
        **random_qkv(1, 70, 70, 2, 2, 8, 8),
        causal=True,
        normalize=False,
        log_decay=torch.full(shape, -20.0),
    )


@pytest.mark.parametrize("rule", RULES)
def test_any_strides(rule):
    def scatter(arguments):
        for name in arguments.keys() & {"q", "v", *GATES}:
            arguments[name] = arguments[name].mT.contiguous().mT
        arguments["k"] = arguments["k"][:1].expand(2, -1, -1, -1)

    check(rule, (2, 40, 40, 2, 2, 16, 16), edit=scatter)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_real_input_shows(name, causal):
    inputs = random_qkv(1, 70, 70, 1, 1, 16, 16)
    inputs[name][0, 69 if name == "q" else 0, 0, 3] = torch.nan
    assert linear_attention(**inputs, causal=causal)[0, 69].isnan().any()


def test_no_keys_give_zero_even_without_eps():
    attend = partial(linear_attention, key_mask=torch.zeros(1, 5, dtype=torch.bool), eps=0.0)
    results = oracles.evaluate(attend, random_qkv(1, 5, 5, 1, 1, 4, 4))
    assert not any(x.any() for x in results.values())


def test_sums_do_not_overflow_under_float16_autocast():
    twos = torch.full((1, 256, 1, 64), 2.0)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(linear_attention(twos, twos, twos), twos.half())


def test_a_packed_state_of_the_wrong_size_names_the_boundaries():
    x, state = torch.ones(1, 4, 1, 2), (torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2))
    with pytest.raises(ValueError, match=r"state .* \(sequences in cu_seqlens, G, E, D\) = \(2,"):
        linear_attention(x, x, x, causal=True, cu_seqlens=torch.tensor([0, 1, 4]), state=state)


@pytest.mark.parametrize("causal", [False, True])
def test_elu_has_its_gradient_at_zero(causal):
    q, k, v = torch.randn(3, 1, 9, 2, 4).relu().requires_grad_().unbind()
    fused = linear_attention(q, k, v, causal=causal)
    features = (torch.nn.functional.elu(x) + 1 for x in (q, k))
    apart = linear_attention(*features, v, causal=causal, feature_map=None)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (q, k)) for y in (fused, apart)))
