"""The arguments of each operator: the contract between `functional` and every back end.

Shapes and dtypes are checked before a call is made. What depends on the values of a tensor is
checked by its `validate`, inside the operator, where a compiler does not look. A call with
`unread` flags the inputs that the needed gradients do not read. Those are not kept, nor are the
results that carry gradients.

N batch, L queries, S keys, H query heads, G key heads (G divides H), E key width, D value width.
Inputs have any strides; results are contiguous. "Wide" is float32, or float64 for float64 input.

Padding may hold anything, NaN too. It is a key that `key_mask` drops or that `mask` hides from
every query, and in a backward pass also a query whose results have gradients of zeros.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support import memory
from .._support.boundaries import host_values
from .._support.torch_internals.modes import pass_recorder, step_recorder
from . import int8

DROPOUT_BITS = 24
NORM_EPSILON = 1e-6


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and states."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def sequences(cu_seqlens: Tensor | None, length: int) -> list[tuple[int, int]]:
    """The first and past-the-last position of each sequence along L. It stalls no device."""
    if cu_seqlens is None:
        return [(0, length)]
    boundaries = host_values(cu_seqlens)
    if boundaries[0] != 0 or boundaries[-1] != length:
        raise ValueError(
            f"cu_seqlens runs from {boundaries[0]} to {boundaries[-1]}, "
            f"but must run from 0 to the length, {length}."
        )
    spans = list(pairwise(boundaries))
    for start, stop in spans:
        if stop < start:
            raise ValueError(f"cu_seqlens falls from {start} to {stop}, but must never decrease.")
    return spans


def check_boundaries(cu_seqlens: Tensor | None, length: int) -> None:
    if cu_seqlens is not None and (recorder := pass_recorder()):
        recorder.beforehand(sequences, cu_seqlens, length)
    else:
        sequences(cu_seqlens, length)


def check_scale(scale: float) -> None:
    if not abs(scale) < math.inf:
        raise ValueError(f"scale is {scale}, but must be finite.")


def or_zeros(gradient: Tensor | None, result: Tensor) -> Tensor:
    """The gradient of a result, where None stands for zeros."""
    return result.new_zeros(()).expand(result.shape) if gradient is None else gradient


def _given(call: Any, *names: str) -> set[str]:
    return {name for name in names if getattr(call, name) is not None}


class Softmax(NamedTuple):
    """Softmax over the keys that every given restriction allows.

    A score is softcap · tanh(scale · q·k / softcap) + mask + self_bias − alibi · |i + offset − j|
    + distance_bias[h, R + clamp(j − i − offset, −R, R)].
    A sink is one more score in each row, which is neither capped nor dropped, and has no value.

    Results, of which the first two carry gradients:
        output (N,L,H,D).
        lse, wide (N,L,H), with N = 0 unless `return_lse`: see `log_sum_exp`.
        peak and total, wide (N,H,L): each row's largest score and its sum of exp(score − peak),
            the sink included; both 0 in an empty row. They are kept apart because a mask value
            such as −1e9 would swallow the logarithm of the sum.
        The output before rounding, wide, with N = 0 unless `keep_wide`.
    """

    q: Tensor  # (N,L,H,E)
    k: Tensor  # (N,S,G,E); in a native forward pass, both may be the rows of an int8 cache
    v: Tensor  # (N,S,G,D)
    mask: Tensor | None  # 4-D, broadcasts to (N,H,L,S); bool, or wide and added to the scores
    sinks: Tensor | None  # wide (H,), contiguous; −∞ is no sink
    alibi: Tensor | None  # wide (H,), contiguous; it has no gradient
    distance_bias: Tensor | None  # wide (H,2R+1); it has no gradient
    key_mask: Tensor | None  # bool (N,S)
    cu_seqlens: Tensor | None  # int64; N = 1 and L = S
    groups: Tensor | None  # int64 (N,H,L): the row of `indices` that lists a query's keys
    # ... or (N,H,L,J): J distinct rows. No key is then in two rows, nor in another sequence's.
    indices: Tensor | None  # int64 (N,H,C,K): key positions, or -1
    seed: Tensor | None  # int32 scalar, given if dropout > 0
    first: int | None  # query i may see keys i + first ...
    last: int | None  # ... to i + last
    scale: float
    dropout: float
    self_bias: float  # added to the score where j = i
    softcap: float | None = None  # positive and finite
    offset: int = 0  # for those two biases alone: `first` and `last` include it already
    return_lse: bool = False
    # A hint that a backward pass will follow on a CPU in half precision. The native one needs the
    # output before rounding, and without it runs the forward pass again.
    keep_wide: bool = False
    # Both products are of bytes, as portable/_int8_softmax.py rounds them. There is no backward
    # pass. On any back end, k and v may then both be int8 rows of a cache.
    int8: bool = False

    def validate(self) -> None:
        check_boundaries(self.cu_seqlens, self.q.shape[1])
        if self.indices is not None and self.indices.is_cpu and self.indices.numel():
            largest, keys = int(self.indices.max()), self.k.shape[1]
            if largest >= keys:
                raise ValueError(f"indices holds position {largest}, but there are {keys} keys.")

    def needs(self) -> set[str]:
        """What it asks for beyond plain or causal attention. A back end must declare each."""
        needs = _given(self, "mask", "key_mask", "cu_seqlens", "softcap", "sinks")
        needs |= _given(self, "alibi", "distance_bias")
        if self.first is not None:
            needs.add("window")
        if self.indices is not None or self.self_bias:
            needs.add("gathered keys")
        if self.dropout:
            needs.add("dropout")
        if self.return_lse:
            needs.add("return_lse")
        if self.int8:
            needs.add("int8")
        return needs

    @property
    def has_several_groups(self) -> bool:
        return self.groups is not None and self.groups.dim() == 4

    @property
    def magnifies(self) -> bool:
        """Whether the scale enlarges rounding errors, so that the backward pass must take care."""
        return abs(self.scale) > 1

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its DROPOUT_BITS random bits are at least this."""
        return round(self.dropout * (1 << DROPOUT_BITS))

    @property
    def dropout_gain(self) -> float:
        """The factor on the weights that are kept."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def empty_results(self) -> tuple[Tensor, ...]:
        q = self.q
        batch, length, heads, _ = q.shape
        wide = accumulation_dtype(q.dtype)
        width = int8.channels(self.v)
        return (
            memory.empty(q, (batch, length, heads, width)),
            q.new_empty(batch if self.return_lse else 0, length, heads, dtype=wide),
            q.new_empty(batch, heads, length, dtype=wide),
            q.new_empty(batch, heads, length, dtype=wide),
            q.new_empty(batch if self.keep_wide else 0, length, heads, width, dtype=wide),
        )


class Scan(NamedTuple):
    """Linear attention, or the delta rule if `beta` is given. B is N, or the packed sequences.

    Results: the output (N,L,H,D); the final memory (B,G,E,D) and key sum (B,G,E), wide, with B = 0
    unless `return_state`; the denominators (N,L,H), wide, with N = 0 unless `normalize`.
    """

    q: Tensor  # (N,L,H,E)
    k: Tensor  # (N,S,G,E); S = L if causal or packed
    v: Tensor  # (N,S,G,D)
    log_decay: Tensor | None  # (N,L,G,1) or (N,L,G,E); any float dtype; causal only
    beta: Tensor | None  # (N,L,G); any float dtype; causal, not normalised
    memory: Tensor | None  # wide (B,G,E,D)
    key_sum: Tensor | None  # wide (B,G,E)
    key_mask: Tensor | None  # bool (N,S)
    cu_seqlens: Tensor | None  # int64; N = 1
    feature: str  # φ: "identity", "elu", or "unit" for x / √(Σx² + NORM_EPSILON)
    causal: bool
    normalize: bool
    return_state: bool
    scale: float  # multiplies φ(q)
    eps: float

    def needs(self) -> set[str]:
        """What it asks for beyond linear attention without decay. A back end must declare each."""
        needs = _given(self, "key_mask", "cu_seqlens")
        per_channel = self.log_decay is not None and self.log_decay.shape[3] > 1
        if self.log_decay is not None:
            needs.add("decay per channel" if per_channel else "decay per head")
        if self.beta is not None:
            needs.add(
                "the delta rule with a decay per channel" if per_channel else "the delta rule"
            )
        return needs

    def validate(self) -> None:
        check_boundaries(self.cu_seqlens, self.q.shape[1])
        check_scale(self.scale)
        decay = self.log_decay
        # Elsewhere than on a CPU, looking at a value would stall the device. A recorded step must
        # not look either, and runs only the library's own gates.
        if decay is None or not decay.is_cpu or not decay.numel() or step_recorder():
            return
        if decay.amax() <= 0:
            return
        if (largest := float(decay.nan_to_num(0, torch.inf).amax())) > 0:  # Padding may hold NaN.
            raise ValueError(
                f"log_decay reaches {largest:.3g}, but must be at most 0. "
                "Pass the logarithm of the decay, such as logsigmoid(x)."
            )

    def empty_results(self) -> tuple[Tensor, ...]:
        q = self.q
        batch, length, heads, width = q.shape
        _, _, key_heads, value_width = self.v.shape
        wide = accumulation_dtype(q.dtype)
        states = 0
        if self.return_state:
            states = batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return (
            memory.empty(q, (batch, length, heads, value_width)),
            q.new_empty(states, key_heads, width, value_width, dtype=wide),
            q.new_empty(states, key_heads, width, dtype=wide),
            q.new_empty(batch if self.normalize else 0, length, heads, dtype=wide),
        )


class TopKeys(NamedTuple):
    """Result: int64 (N,H,L,top), the allowed keys of largest q·k in any order, or -1."""

    q: Tensor  # (N,L,H,E)
    k: Tensor  # (N,S,G,E)
    mask: Tensor | None  # bool, 4-D, broadcasts to (N,H,L,S)
    key_mask: Tensor | None  # bool (N,S)
    causal: bool
    top: int

    def scoring(self) -> Softmax:
        """The softmax call that has the same scores."""
        return Softmax(
            q=self.q,
            k=self.k,
            v=self.k,
            mask=self.mask,
            sinks=None,
            alibi=None,
            distance_bias=None,
            key_mask=self.key_mask,
            cu_seqlens=None,
            groups=None,
            indices=None,
            seed=None,
            first=None,
            last=0 if self.causal else None,
            scale=1.0,
            dropout=0.0,
            self_bias=0.0,
        )

    def empty_results(self) -> tuple[Tensor, ...]:
        batch, length, heads, _ = self.q.shape
        return (self.q.new_empty(batch, heads, length, self.top, dtype=torch.int64),)


class TopBlocks(NamedTuple):
    """Result: int64 (N,H,L,top), blocks between a query's first and last, in any order, or -1.

    The first block, and those within `recent` of its own, go before the rest. Those are ranked by
    the highest q · c over their `centres`. Ties go to the earlier block.

    A block's mean alone would hide the one key that a query looks for. So seeds are picked in
    turn, each the key farthest from that mean and from the seeds so far. A centre c is the mean of
    the keys that are nearest to one seed, or that seed if there are none.
    """

    q: Tensor  # (N,L,H,E)
    k: Tensor  # (N,S,G,E)
    members: Tensor  # int64 (N,C,K): the positions of each block's keys, or -1
    spans: Tensor  # int64 (N,L,3): each query's first, own and last block
    centres: int
    recent: int
    top: int

    def empty_results(self) -> tuple[Tensor, ...]:
        batch, length, heads, _ = self.q.shape
        return (memory.empty(self.q, (batch, heads, length, self.top), torch.int64),)


class HashBits(NamedTuple):
    """Result: int64 (N,L,H), whose bit b is x·planes[b,:E] > planes[b,E]."""

    x: Tensor  # (N,L,H,E)
    planes: Tensor  # wide (bits, E+1), with at most 64 bits

    def empty_results(self) -> tuple[Tensor, ...]:
        return (self.x.new_empty(self.x.shape[:3], dtype=torch.int64),)


class KMeans(NamedTuple):
    """Lloyd's algorithm under the Hamming distance, with one update per row of `restarts`.

    Results, all int64: groups (N,H,L), -1 for padding; counts (N,H,C); centroids (N,H,C).
    """

    hashes: Tensor  # int64 (N,H,L)
    real: Tensor | None  # bool (N,L)
    centroids: Tensor  # int64 (N,H,C), C ≥ 1
    restarts: Tensor  # int64 (updates, C): what an empty cluster becomes
    bits: int  # an update sets this many low bits

    def empty_results(self) -> tuple[Tensor, ...]:
        shapes = self.hashes.shape, self.centroids.shape, self.centroids.shape
        return tuple(self.hashes.new_empty(shape) for shape in shapes)


class Convolution(NamedTuple):
    """y_t = Σ_j weight[:, j] x_{t−K+1+j} + bias, where t counts the real tokens of a sequence.

    Results, in the dtype of x: y (N,L,C), with zeros for padding; the last real inputs (N,K−1,C),
    with N = 0 unless `return_state`.
    """

    x: Tensor  # (N,L,C)
    weight: Tensor  # (C,K), K ≥ 1; float64 only if x is
    bias: Tensor | None  # (C,); likewise
    state: Tensor | None  # (N,K−1,C), in the dtype of x: the inputs before the first
    key_mask: Tensor | None  # bool (N,L)
    cu_seqlens: Tensor | None  # int64; N = 1, and no state comes or goes
    silu: bool  # applied to y
    return_state: bool

    def validate(self) -> None:
        check_boundaries(self.cu_seqlens, self.x.shape[1])

    def empty_results(self) -> tuple[Tensor, ...]:
        x, reach = self.x, self.weight.shape[1] - 1
        states = x.shape[0] if self.return_state else 0
        return memory.empty(x, x.shape), x.new_empty(states, reach, x.shape[2])


#: The activations that gate one half of a row by the other.
JOINED = "swiglu", "geglu"


def _empty_activated(x: Tensor, width: int, activation: str) -> tuple[Tensor, ...]:
    return (memory.empty(x, (*x.shape[:-1], width // 2 if activation in JOINED else width)),)


class Linear(NamedTuple):
    """Result: activation(x Wᵀ + bias) + addend. All the tensors have one dtype."""

    x: Tensor  # (..., width)
    weight: Tensor  # (outputs, width)
    bias: Tensor | None  # (outputs,)
    addend: Tensor | None = None  # Like the result, whose gradient is also its own.
    activation: str = "none"  # As in Activate; any other than "none" is for inference.

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return not needed[1], not needed[0], True, True

    def gradients(
        self, linear: Callable[..., Any], given: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor]:
        """The backward pass of any back end: two more calls of its `linear`."""
        gradient, x = given[0], self.x.reshape(-1, self.x.shape[-1])
        rows = gradient.reshape(-1, gradient.shape[-1])
        products = Linear(gradient, self.weight.t(), None), Linear(rows.t(), x.t(), None)
        found = [linear(call)[0] for call in compress(products, needed)]
        return [*found, rows.sum(0)] if needed[2] else found

    def empty_results(self) -> tuple[Tensor, ...]:
        return _empty_activated(self.x, self.weight.shape[0], self.activation)


class Int8Linear(NamedTuple):
    """Result: activation(x Wᵀ + bias), where each row of x is rounded as W was. See `int8`.

    The gradient of x is the result's, rounded, times W. So it does not depend on x.
    """

    x: Tensor  # (..., inputs)
    bias: Tensor | None  # (outputs,), of any float dtype but float64
    packed: Tensor  # contiguous
    outputs: int  # for the JOINED activations, a multiple of 32
    activation: str  # Any other than "none" is for inference.

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return True, True

    def gradients(
        self, of_x: Callable[..., Tensor], given: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor]:
        """The backward pass of any back end, around its own `of_x(call, gradient)`."""
        found = [of_x(self, given[0])] if needed[0] else []
        if needed[1] and self.bias is not None:
            rows = given[0].reshape(-1, self.outputs)
            found.append(rows.sum(0, dtype=torch.float32).to(self.bias.dtype))
        return found

    def empty_results(self) -> tuple[Tensor, ...]:
        return _empty_activated(self.x, self.outputs, self.activation)


class Int8Adapted(NamedTuple):
    """Results: Int8Linear + thin · upᵀ, and thin = scale · x downᵀ, which has no gradient.

    As one call, it adds to each wide product in place, while that is still in a cache.
    """

    x: Tensor  # (..., inputs)
    bias: Tensor | None  # As in Int8Linear.
    down: Tensor  # (rank, inputs), in the dtype of x
    up: Tensor  # (outputs, rank), likewise
    packed: Tensor
    scale: float

    @property
    def base(self) -> Int8Linear:
        return Int8Linear(self.x, self.bias, self.packed, self.up.shape[0], "none")

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return False, True

    def forward(self, backend: Any) -> tuple[Tensor, ...]:
        """The forward pass, from a back end's `int8_linear`, `linear` and `add_product`."""
        thin = backend.linear(Linear(self.x, self.down, None))[0] * self.scale
        return backend.add_product(backend.int8_linear(self.base)[0], thin, self.up), thin

    def backward(
        self,
        results: Sequence[Tensor],
        given: Sequence[Tensor],
        needed: Sequence[bool],
        backend: Any,
    ) -> list[Tensor]:
        found: list[Tensor] = backend.int8_linear_backward(self.base, (), given, needed)
        of_thin = backend.linear(Linear(given[0], self.up.t(), None))[0].mul_(self.scale)
        if needed[0]:
            found[0] = backend.add_product(found[0], of_thin, self.down.t())
        for pair in compress([(of_thin, self.x), (given[0], results[-1])], needed[2:]):
            left, right = (x.reshape(-1, x.shape[-1]).t() for x in pair)
            found += backend.linear(Linear(left, right, None))
        return found

    def empty_results(self) -> tuple[Tensor, ...]:
        thin = self.x.new_empty(*self.x.shape[:-1], self.down.shape[0])
        return *self.base.empty_results(), thin


class Activate(NamedTuple):
    """Result: addend + dropout(activation(x)), rounded once."""

    x: Tensor  # (..., width)
    addend: Tensor | None  # Like the result, whose gradient is also its own.
    seed: Tensor | None  # int32 scalar, given if dropout > 0
    activation: str  # "none", "relu", "gelu", "tanhgelu", "silu", "sigmoid", or one of JOINED
    dropout: float  # below 1

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return self.activation == "none", True

    def empty_results(self) -> tuple[Tensor, ...]:
        return _empty_activated(self.x, self.x.shape[-1], self.activation)


class Gate(NamedTuple):
    """Result: activation(x) · value. Only those two are kept for the backward pass."""

    x: Tensor  # (..., width)
    value: Tensor  # like x
    activation: str  # As in Activate, but none of JOINED.

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return False, False

    def empty_results(self) -> tuple[Tensor, ...]:
        return (memory.empty(self.x, self.x.shape),)


class Norm(NamedTuple):
    """Result: LayerNorm if `centred`, else RMSNorm, of x + update."""

    x: Tensor  # (..., width)
    weight: Tensor | None  # (width,), in float32 or the dtype of x
    bias: Tensor | None  # likewise
    update: Tensor | None  # like x; for inference
    eps: float
    centred: bool

    def unread(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return False, False, True

    def empty_results(self) -> tuple[Tensor, ...]:
        return (memory.empty(self.x, self.x.shape),)


class SelectiveScan(NamedTuple):
    """h_t = exp(step_t · rates) · h_{t−1} + step_t · x_t · b_t. All floats are wide.

    Results: y_t = h_t · c_t, (N,L,C); the last h, (N,S,C).
    """

    x: Tensor  # (N,L,C)
    step: Tensor  # (N,L,C)
    rates: Tensor  # (S,C)
    b: Tensor  # (N,L,S)
    c: Tensor  # (N,L,S)
    state: Tensor | None  # (N,S,C)
    starts: Tensor | None  # bool (N,L): h is zero before these tokens

    def empty_results(self) -> tuple[Tensor, ...]:
        x = self.x
        return memory.empty(x, x.shape), x.new_empty(x.shape[0], *self.rates.shape)
