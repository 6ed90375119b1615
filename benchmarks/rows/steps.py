"""A token through a stack, and what padding costs a stack."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from works import E, H, Row, Work, built, random, seeded, work_of

TOKENS = 128
MODERN = {
    "norm_first": True,
    "normalization": "rms",
    "activation": "swiglu",
    "rotary": True,
    "n_kv_heads": 2,
}
LENGTHS = torch.linspace(64, 1024, 16).long()


def _stepper(kind: str, options: dict[str, Any]) -> Any:
    return seeded(built("RecurrentEncoderBuilder", kind, 8, 32, **options))


def stepping(kind: str, options: dict[str, Any], *, exact: bool) -> Work:
    model = _stepper(kind, options)

    def generate(x: Tensor) -> Tensor:
        state = None
        for token in x:
            y, state = model(token, state=state)
        return y

    return work_of(generate, random((TOKENS, 1, H * 32)))


def reading(kind: str, options: dict[str, Any], *, exact: bool) -> Work:
    """The same weights in one block of memory, read by all threads once for each token."""
    weights = torch.cat([x.detach().flatten() for x in _stepper(kind, options).parameters()])
    return lambda: [weights.sum() for _ in range(TOKENS)]


def _sequences() -> Sequence[Tensor]:
    return random((int(LENGTHS.sum()), H * E))[0].split(LENGTHS.tolist())


def padded(kind: str, skip_padding: bool, *, exact: bool) -> Work:
    model = seeded(built("TransformerEncoderBuilder", kind, 2, E, skip_padding=skip_padding))
    real = import_module("fast_transformers.masking").LengthMask(LENGTHS)
    batch = torch.nn.utils.rnn.pad_sequence(_sequences(), batch_first=True)
    kept = real.bool_matrix.clone() if exact else ...
    return work_of(lambda x: model(x, length_mask=real)[kept], [batch])


def packed(kind: str, *, exact: bool) -> Work:
    model = seeded(built("TransformerEncoderBuilder", kind, 2, E))
    boundaries = torch.nn.functional.pad(LENGTHS.cumsum(0), (1, 0))
    return work_of(lambda x: model(x, cu_seqlens=boundaries)[0], [torch.cat(_sequences())[None]])


ROWS = [
    *(
        Row(
            f"{TOKENS} steps, {kind}, {style}",
            partial(stepping, kind, options),
            {"reading the weights": partial(reading, kind, options)},
            same_result=False,
        )
        for style, options in (("stock", {}), ("modern", MODERN))
        for kind in ("causal-linear", "delta", "full")
    ),
    *(
        Row(
            f"padded {kind} encoder{', skip_padding' if skip else ''}",
            partial(padded, kind, skip),
            {"ours, packed": partial(packed, kind)},
        )
        for kind, skip in (("full", True), ("linear", True), ("full", False))
    ),
]
