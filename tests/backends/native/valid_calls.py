"""Strategies for valid calls of each operator."""

from functools import partial
from typing import NamedTuple

import oracles
import torch
from backends.native.cases import Case
from backends.native.drawing import DTYPES, LENGTHS, WIDTHS, Drawer
from hypothesis import strategies as st

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention
from fast_transformers.functional.softmax import gathered_attention


class Sizes(NamedTuple):
    batch: int
    length: int
    keys: int
    heads: int
    key_heads: int
    width: int
    value_width: int
    threads: int


def _sizes(d, long, *, square, packed):
    """A long call has more threads than heads, so that they must cut up its sequences."""
    lengths = (513, 530, 577, 770, 1030) if long else LENGTHS
    widths = (8, 5, 16, 20, 32) if long else WIDTHS
    length, key_heads = d.one_of(*lengths), d.one_of(1, 1, 2) if long else d.one_of(1, 2, 3)
    return Sizes(
        batch=1 if packed or long else d.one_of(1, 2, 1, 2, 3, 1, 2, 0),
        length=length,
        keys=length if square or packed or d.flag() else d.one_of(*lengths, 1, 129, 200),
        heads=key_heads * (d.one_of(1, 2) if long else d.one_of(1, 1, 2, 4)),
        key_heads=key_heads,
        width=d.one_of(*widths),
        value_width=d.one_of(*widths),
        threads=d.one_of(2, 3, 4, 7) if long else d.one_of(1, 2, 3, 5),
    )


def _tokens(d, sizes, sample=torch.randn):
    """q, k, v and key_mask. Padded keys and values hold NaN."""
    dtype, key_mask = d.one_of(*DTYPES), d.key_mask(sizes.batch, sizes.keys)
    padding = None if key_mask is None else ~key_mask
    keys = sizes.batch, sizes.keys, sizes.key_heads
    return {
        "q": d.laid_out(sample(sizes.batch, sizes.length, sizes.heads, sizes.width).to(dtype)),
        "k": d.laid_out(sample(*keys, sizes.width).to(dtype), padding),
        "v": d.laid_out(torch.randn(*keys, sizes.value_width).to(dtype), padding),
        "key_mask": key_mask,
    }


def _case(d, function, oracle, arguments, sizes, state_shapes=()):
    output = torch.randn(sizes.batch, sizes.length, sizes.heads, sizes.value_width)
    cotangents = [d.laid_out(output.to(arguments["q"].dtype))]
    cotangents += [d.laid_out(torch.randn(shape)) for shape in state_shapes]
    if state_shapes and d.rarely():
        cotangents[d.one_of(*range(len(cotangents)))] = None
    names = "q", "k", "v", "mask", "sinks", "beta", "log_decay", "state", "state0", "state1"
    frozen = {name for name in names if d.flag()} if d.rarely() else set()
    return Case(function, oracle, arguments, sizes.threads, cotangents, frozen)


def _softmax_arguments(d, sizes):
    full = sizes.batch, sizes.heads, sizes.length, sizes.keys
    arguments = _tokens(d, sizes)
    unit = max(sizes.width, 1) ** -0.5
    # A lone key's score has the gradient dy·v − dy·y = 0, which a rounded y would turn into noise.
    # Gains that are powers of two round nothing.
    rates = (0.1, 0.5) if arguments["q"].dtype == torch.float32 else (0.5, 0.75)
    return arguments | {
        "causal": d.flag(),
        "mask": d.mask(full, (None, torch.bool, torch.float32, arguments["q"].dtype)),
        "scale": d.one_of(None, 2 * unit, -unit, 0.0 if d.rarely() else unit / 2),
        "dropout": d.one_of(0.0, 0.0, 0.0, *rates),
    }


def _softmax_oracle(q, k, v, *, dropout, **options):
    """Dropout is read off a uniform attention over one-hot values, under the same seed."""
    if dropout and k.shape[1]:
        (batch, length, heads, _), keys = q.shape, k.shape[1]
        blank = partial(torch.zeros, dtype=torch.float32)
        one_hot = torch.eye(keys)[None, :, None].expand(batch, keys, 1, keys)
        with use_backend("portable"):
            kept = softmax_attention(
                blank(batch, length, heads, 1), blank(batch, keys, 1, 1), one_hot, dropout=dropout
            )
        options["dropped"] = kept.transpose(1, 2).gt(0).double() / (1 - dropout)
    options["scale"] = options["scale"] if q.shape[3] else 1.0
    return oracles.softmax_attention(q, k, v, **options)


@st.composite
def softmax_calls(draw, long=False):
    d = Drawer(draw)
    packed = d.rarely()
    sizes = _sizes(d, long, square=False, packed=packed)
    if not packed and d.rarely():  # Decoding: a query or a few, against a cache.
        keys = d.one_of(1500, 2100) if long else d.one_of(63, 64, 65, 130, 257)
        sizes = sizes._replace(length=d.one_of(1, 1, 2, 4, 5, 8), keys=keys)
    sides = 0, 1, 5, 31, 32, 63, 64, 100, 2**31, 2**70
    arguments = _softmax_arguments(d, sizes) | {
        "window": (d.one_of(*sides), d.one_of(*sides)) if d.flag() else None,
        "offset": d.one_of(0, 0, *[sizes.keys - sizes.length] * 3, 1, -1, 17, -40, 2**32),
        "cu_seqlens": d.cu_seqlens(sizes.length) if packed else None,
        "softcap": d.one_of(0.5, 30.0) if d.rarely() else None,
        "sinks": d.laid_out(torch.randn(sizes.heads)) if d.rarely() else None,
    }
    if abs(arguments["offset"]) < 100 and d.rarely():  # Far keys would leave scores no digits.
        arguments["alibi"] = torch.rand(sizes.heads) / 8
    return _case(d, softmax_attention, _softmax_oracle, arguments, sizes)


def _gathered_oracle(q, k, v, *, groups, indices, self_bias, mask, **options):
    """A key that is listed m times has log(m) added to its score."""
    positions, rows = torch.arange(k.shape[1]), torch.arange(indices.shape[2])
    listings = (indices[..., None] == positions).sum(3).double()
    bias = ((groups[..., None] == rows).double() @ listings).log()
    bias = bias + self_bias * (torch.arange(q.shape[1])[:, None] == positions)
    if mask is not None:
        bias = bias + (mask.double().log() if mask.dtype == torch.bool else mask)
    return _softmax_oracle(q, k, v, mask=bias, **options)


@st.composite
def gathered_calls(draw, long=False):
    d = Drawer(draw)
    sizes = _sizes(d, long, square=False, packed=False)
    rows, listed = d.one_of(1, 2, 5, 40, 0), d.one_of(1, 3, 16, 17, 64, 65, 130, 0)
    groups = torch.randint(-1, rows + 1, (sizes.batch, sizes.heads, sizes.length))
    indices = torch.randint(-1, sizes.keys, (sizes.batch, sizes.heads, rows, listed))
    arguments = _softmax_arguments(d, sizes) | {
        "groups": d.laid_out(groups),
        "indices": d.laid_out(indices),
        "self_bias": d.one_of(0.0, -2.0),
    }
    return _case(d, gathered_attention, _gathered_oracle, arguments, sizes)


def _gate(d, values, tokens):
    key_mask = tokens["key_mask"]
    dtype = d.one_of(torch.float32, tokens["q"].dtype, torch.float32, torch.float64)
    return d.laid_out(values.to(dtype), None if key_mask is None else ~key_mask)


def _log_decay(d, shape, tokens):
    """Weak or strong decays, some of which may wipe the state."""
    log_decay = -torch.rand(shape) * d.one_of(0.1, 0.002, 2.0, 0.0)
    if d.rarely():
        log_decay[torch.rand(shape) < 0.1] = d.one_of(-30.0, -1e4, -torch.inf)
    return _gate(d, log_decay, tokens)


def _packing_and_state_shape(d, sizes, packed):
    cu_seqlens = d.cu_seqlens(sizes.length) if packed else None
    rows = len(cu_seqlens) - 1 if packed else sizes.batch
    return cu_seqlens, (rows, sizes.key_heads, sizes.width, sizes.value_width)


def _scan_sizes(d, long, *, square, packed):
    sizes = _sizes(d, long, square=square, packed=packed)
    return sizes._replace(length=1, keys=1) if not long and d.rarely() else sizes  # One step.


@st.composite
def linear_calls(draw, long=False):
    d = Drawer(draw)
    rule = d.one_of("global", "causal", "decayed", "gated")
    decays, packed, return_state = rule in ("decayed", "gated"), d.rarely(), d.flag()
    square = decays or (return_state and rule == "causal")
    sizes = _scan_sizes(d, long, square=square, packed=packed)
    feature_map, normalize = d.one_of("elu", None), d.flag()
    # Features of both signs would put denominators near zero, where no result is accurate.
    positive = normalize and not feature_map
    tokens = _tokens(d, sizes, (lambda *size: torch.rand(size) + 0.5) if positive else torch.randn)
    cu_seqlens, shape = _packing_and_state_shape(d, sizes, packed)
    decay_shape = tokens["k"].shape[: 4 if rule == "gated" else 3]
    state = None
    if d.flag():
        state = d.laid_out(torch.randn(shape)), d.laid_out(torch.rand(shape[:3]) + 0.5)
    arguments = tokens | {
        "causal": rule != "global",
        "feature_map": feature_map,
        "normalize": normalize,
        "eps": d.one_of(1e-6, 0.5),
        "log_decay": _log_decay(d, decay_shape, tokens) if decays else None,
        "cu_seqlens": cu_seqlens,
        "state": state,
        "return_state": return_state,
    }
    shapes = (shape, shape[:3]) if return_state else ()
    return _case(d, linear_attention, oracles.linear_attention, arguments, sizes, shapes)


@st.composite
def delta_calls(draw, long=False):
    d = Drawer(draw)
    packed, return_state, normalize_qk = d.rarely(), d.flag(), d.flag()
    sizes = _scan_sizes(d, long, square=True, packed=packed)

    def sample(*size):
        """Norms from 1/2 to 1: longer keys blow the state up, and shorter ones their gradient."""
        magnitudes = (torch.rand(size) + 1) / 2 * max(sizes.width, 1) ** -0.5
        return magnitudes * torch.randn(size).sign() * (3 if normalize_qk else 1)

    tokens = _tokens(d, sizes, sample)
    cu_seqlens, shape = _packing_and_state_shape(d, sizes, packed)
    per_token = tokens["k"].shape[:3]
    arguments = tokens | {
        "beta": _gate(d, torch.rand(per_token) * d.one_of(1.0, 2.0), tokens),
        "log_decay": _log_decay(d, per_token, tokens) if d.flag() else None,
        "scale": d.one_of(None, 1.0, -0.5) if sizes.width else 1.0,
        "normalize_qk": normalize_qk,
        "cu_seqlens": cu_seqlens,
        "state": d.laid_out(torch.randn(shape)) if d.flag() else None,
        "return_state": return_state,
    }
    shapes = (shape,) if return_state else ()
    return _case(d, delta_attention, oracles.delta_attention, arguments, sizes, shapes)
