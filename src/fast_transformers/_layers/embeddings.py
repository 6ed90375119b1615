"""What a published model does to its tokens before its first layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._support.values import can_read, require
from .dense import dropped, embed, normalize

_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11}
_FEW_IDS = 64


class Embeddings(nn.Module):
    """dropout(norm(tokens[ids] · scale + types[type ids] + positions[position ids + offset])).

    Args:
        tokens, positions, types: Tables. Each may be None, as may `norm`.
        scales_vectors: `scale` applies also to embeddings that are given in place of ids.
        rounds_scale: `scale` is first rounded to the dtype of the embeddings.
        padding_id: By default, positions count the ids other than this one, from padding_id + 1.
        types_are_tokens: Type ids, if any are given, are looked up in `tokens`.
    """

    def __init__(
        self,
        tokens: nn.Module | None = None,
        positions: nn.Module | None = None,
        types: nn.Module | None = None,
        norm: nn.Module | None = None,
        rate: float = 0.0,
        *,
        scale: float = 1.0,
        scales_vectors: bool = False,
        rounds_scale: bool = False,
        offset: int = 0,
        padding_id: int | None = None,
        types_are_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.tokens, self.positions, self.types, self.norm = tokens, positions, types, norm
        self.dropout = nn.Dropout(rate)
        self.scale, self.scales_vectors, self.rounds_scale = scale, scales_vectors, rounds_scale
        self.offset, self.padding_id, self.types_are_tokens = offset, padding_id, types_are_tokens

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, types: Tensor | None = None
    ) -> Tensor:
        """(N, L, width), for ids (N, L) or embeddings, and positions and types (N or 1, L)."""
        return self.embed(*self.checked(inputs, positions, types))

    def checked(
        self, inputs: Tensor, positions: Tensor | None = None, types: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of `embed`: defaults are filled in, and all ids are int64 and in range."""
        if not inputs.is_floating_point():
            inputs = _rows_of(self.tokens, inputs, "A token")
        positions = self.default_positions(inputs) if positions is None else positions
        positions = _rows_of(self.positions, positions, "A position", self.offset)
        if types is None or self._type_table is None:
            return inputs, positions, None if self.types is None else torch.zeros_like(positions)
        return inputs, positions, _rows_of(self._type_table, types, "A token type")

    def default_positions(self, inputs: Tensor) -> Tensor:
        """Int64 (N or 1, L)."""
        if self.padding_id is not None and not inputs.is_floating_point():
            counts = inputs != self.padding_id
            return counts.cumsum(1) * counts + self.padding_id
        first = 0 if self.padding_id is None else self.padding_id + 1
        return torch.arange(first, first + inputs.shape[1], device=inputs.device)[None]

    def embed(self, inputs: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """`forward`, for what `checked` returns. In inference it consists of kernel calls."""
        are_ids = not inputs.is_floating_point()
        x = embed(self.tokens, inputs) if are_ids else inputs
        if self.scale != 1 and (are_ids or self.scales_vectors):
            x = x * (_rounded(self.scale, x.dtype) if self.rounds_scale else self.scale)
        if types is not None:
            x = x + embed(self._type_table, types)
        placed = None
        if self.positions is not None:
            placed = embed(self.positions, positions + self.offset if self.offset else positions)
        if self.norm is not None:
            return dropped(self.dropout, normalize(self.norm, x, placed))
        return dropped(self.dropout, x if placed is None else x + placed)

    @property
    def _type_table(self) -> nn.Module | None:
        return self.tokens if self.types_are_tokens else self.types


def _rows_of(table: nn.Module | None, ids: Tensor, what: str, offset: int = 0) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{what} is {ids.dtype}, but must be int32 or int64.")
    if (rows := getattr(table, "num_embeddings", None)) is not None and ids.numel():
        low, high = _extremes(ids)
        problem = f"{what} is outside those that the model has, 0 to {rows - offset - 1}."
        require((low >= -offset) & (high < rows - offset), problem, IndexError)
    return ids.long()


def _extremes(ids: Tensor) -> Any:
    """As numbers where they can be read. For one short text, Python finds them sooner."""
    if not can_read(ids):
        return ids.aminmax()
    if ids.dim() == 2 and ids.shape[0] == 1 and ids.shape[1] <= _FEW_IDS:
        (row,) = ids.tolist()
        return min(row), max(row)
    return map(Tensor.item, ids.aminmax())


def _rounded(value: float, dtype: torch.dtype) -> float:
    fraction, exponent = math.frexp(value)
    bits = _SIGNIFICANT_BITS.get(dtype, 24)
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)
