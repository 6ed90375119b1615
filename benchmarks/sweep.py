"""Our speed as a multiple of plain PyTorch's, as one size at a time leaves N=1, L=1024, 8×64."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from machine import in_turns, print_table
from rows.kernels import chunked_causal_linear
from torch import Tensor
from torch.nn.functional import elu, scaled_dot_product_attention
from works import agree, heads_first, random, stored_heads_first, work_of

from fast_transformers.backends import native
from fast_transformers.cli._measure import seconds
from fast_transformers.functional import linear_attention, softmax_attention

Attend = Callable[..., Tensor]
MOST_SCORES = 2**31  # In one softmax call. More would take minutes.


class Shape(NamedTuple):
    N: int = 1
    L: int = 1024
    H: int = 8
    E: int = 64
    ragged: bool = False  # Lengths fall evenly from L to L / N.


SHAPES = [
    *(Shape(L=length) for length in (16, 64, 256, 1024, 4096, 16384, 65536)),
    *(Shape(N=64, L=length) for length in (16, 256)),
    *(Shape(H=1, L=length) for length in (1024, 16384)),
    *(Shape(E=width) for width in (16, 25, 128, 256)),
    Shape(N=8),
    Shape(N=8, ragged=True),
]


def plain_softmax(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None, causal: bool) -> Tensor:
    if real is None:
        return scaled_dot_product_attention(q, k, v, is_causal=causal)
    mask = real[:, None, None]
    if causal:
        mask = mask.expand(-1, 1, q.shape[2], -1).tril()
    return scaled_dot_product_attention(q, k, v, mask)


def plain_linear(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None, causal: bool) -> Tensor:
    if real is not None:
        k = k.masked_fill(~real[:, None, :, None], -torch.inf)
    if causal:
        return chunked_causal_linear(q, k, v)
    q, k = elu(q) + 1, elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(2)[..., None] + 1e-6)


COLUMNS = {  # Ours, the plain form, causal, train.
    "full": (softmax_attention, plain_softmax, False, False),
    "causal": (softmax_attention, plain_softmax, True, False),
    "causal, train": (softmax_attention, plain_softmax, True, True),
    "linear": (linear_attention, plain_linear, False, False),
    "causal-linear": (linear_attention, plain_linear, True, False),
    "causal-linear, train": (linear_attention, plain_linear, True, True),
}


def ratio(shape: Shape, ours: Attend, plain: Attend, causal: bool, train: bool) -> str:
    batch, length, heads, _, ragged = shape
    if ours is softmax_attention and batch * heads * length**2 > MOST_SCORES:
        return ""
    lengths = torch.arange(batch, 0, -1)[:, None] * length // batch
    real = torch.arange(length) < lengths if ragged else None
    qkv = random(*3 * [shape[:4]])
    works = (
        work_of(partial(ours, causal=causal, key_mask=real), qkv, train),
        work_of(
            heads_first(partial(plain, real=real, causal=causal)),
            stored_heads_first([x.detach() for x in qkv]),
            train,
        ),
    )
    agree(str(shape), *(work() for work in works))
    rounds = 1 if length > 4096 else 3
    our_time, plain_time = in_turns([partial(seconds, x, budget=0.1) for x in works], rounds)
    return f"{plain_time / our_time:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--longest", type=int, default=65536, help="leave out greater lengths")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    def cells(shape: Shape) -> list[str]:
        name = f"N={shape.N}, L={shape.L:,}, {shape.H}×{shape.E}{', ragged' * shape.ragged}"
        return [name, *(ratio(shape, *column) for column in COLUMNS.values())]

    title = f"torch {torch.__version__}, {native.instruction_set()}, {args.threads} threads"
    print_table(title, ["Shape", *COLUMNS], cells, [x for x in SHAPES if args.longest >= x.L])


if __name__ == "__main__":
    main()
