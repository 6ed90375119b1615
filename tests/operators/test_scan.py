from functools import partial

import oracles
import pytest
import torch
from oracles import random_qkv

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention

pytestmark = pytest.mark.usefixtures("kernels")
RULES = ["global", "causal", "decayed", "gated", "delta", "decayed delta"]


def check(rule, sizes, dtype=torch.float32, *, stateful=False, edit=None, **options):
    arguments = random_qkv(*sizes, dtype) | options
    batch, _, keys, _, heads, width, value_width = sizes
    if "decayed" in rule:
        arguments.setdefault("log_decay", -torch.rand(batch, keys, heads) * 0.3)
    if rule == "gated":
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
    oracles.assert_matches(*pair, **arguments)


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
def test_one_long_head_on_several_threads(rule, threads):
    threads(3)
    check(rule, (1, 1100, 1100, 1, 1, 32, 32), stateful=True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("packed", [False, True])
def test_heads_that_one_thread_takes_in_turns(rule, packed, threads):
    threads(1)
    batch = 1 if packed else 2
    options = {"cu_seqlens": torch.tensor([0, 17, 17, 50])} if packed else {}
    key_mask = torch.rand(batch, 50) < 0.8
    check(rule, (batch, 50, 50, 20, 10, 16, 16), key_mask=key_mask, stateful=True, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("value_width", [64, 72, 80])
def test_an_output_large_enough_to_bypass_the_cache(causal, value_width):
    """Rows of 72 floats are whole vectors of AVX2, but not whole cache lines."""
    q, k = torch.randn(2, 1, 2050, 8, 4).unbind()
    v = torch.randn(1, 2050, 8, value_width)
    with use_backend("portable"):
        expected = linear_attention(q.double(), k.double(), v.double(), causal=causal)
    torch.testing.assert_close(linear_attention(q, k, v, causal=causal), expected.float())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(rule, dtype):
    check(rule, (1, 40, 40, 2, 2, 25, 16), dtype, stateful=True)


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
        for name in arguments.keys() & {"k", "v", "log_decay", "beta"}:
            arguments[name][~key_mask] = torch.nan

    check(rule, (3, 70, 70, 2, 2, 8, 8), key_mask=key_mask, stateful=stateful, edit=poison)


@pytest.mark.parametrize("rule", RULES)
def test_packed_sequences(rule):
    cu_seqlens = torch.tensor([0, 1, 1, 40, 45, 80])
    check(rule, (1, 80, 80, 2, 1, 8, 8), cu_seqlens=cu_seqlens, stateful=True)


@pytest.mark.parametrize("rule", ["decayed", "gated", "decayed delta"])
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
        for name in arguments.keys() & {"q", "v", "log_decay", "beta"}:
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
