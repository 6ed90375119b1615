"""Checks of the token ids that callers pass."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._support.values import require

Prompts: TypeAlias = Tensor | Sequence[Sequence[int] | Tensor]


def token_ids(tokens: Tensor, name: str, dimensions: int, vocab_size: int | None = None) -> Tensor:
    """`tokens` as int64."""
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{name} is a {type(tokens).__name__}, but must be a tensor of token ids.")
    dtype = tokens.dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    if tokens.dim() != dimensions or not is_integer:
        raise ValueError(
            f"{name} is {tuple(tokens.shape)} of {dtype}, but must be "
            f"{'(N, L)' if dimensions == 2 else 'a list of'} integers."
        )
    tokens = tokens.long()
    if vocab_size is not None:
        problem = f"{name} holds an id outside the vocabulary, which is 0 to {vocab_size - 1}."
        require(((tokens >= 0) & (tokens < vocab_size)).all(), problem, ValueError)
    return tokens


def checked_prompts(prompts: Prompts, vocab_size: int) -> list[Tensor]:
    """An int64 vector for each prompt."""
    if isinstance(prompts, Tensor):
        token_ids(prompts, "prompts", 2)
    elif isinstance(prompts, str) or not hasattr(prompts, "__len__"):
        raise TypeError(
            f"prompts is a {type(prompts).__name__}, but must be a list of lists of token ids."
        )
    rows = [_vector(prompt, f"prompts[{i}]", vocab_size) for i, prompt in enumerate(prompts)]
    for i, row in enumerate(rows):
        if not len(row):
            raise ValueError(f"prompts[{i}] is empty, but needs a token to go on from.")
    return rows


def checked_stop_tokens(tokens: Iterable[int], vocab_size: int) -> set[int]:
    return set(_vector(tokens, "stop_tokens", vocab_size).tolist())


def _vector(tokens: Any, name: str, vocab_size: int) -> Tensor:
    try:
        ids = tokens if isinstance(tokens, Tensor) else torch.tensor(list(tokens))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"{name} is {tokens!r:.40}, but must be a list of token ids.") from None
    return token_ids(ids if ids.numel() else ids.long(), name, 1, vocab_size)
