"""The textbook attention modules, with the conventions of tutorial code.

Here a true or non-zero mask entry means "blocked", the opposite of `masking`. A query with every
key blocked attends to nothing, and gives zeros. B is the batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._layers.dense import dropout_rate, project
from ._masks.objects import mask_or_all, mask_or_unspecified
from ._masks.pattern import find_pattern
from ._masks.resolving import rename_arguments
from ._support.configured import Configured
from ._support.options import whole_number
from ._support.values import broadcasts
from .functional import softmax_attention
from .functional.layout import Layout
from .functional.padding import is_tame, tamed, without_padding
from .masking import BaseMask, FullMask, TriangularCausalMask

__all__ = ["GlobalGate", "MultiHeadAttention", "ScaledDotProductAttention"]


def _allowed(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The allowed pairs: bool (B|1,L|1,S)."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be a tensor (true is blocked).")
    full = q.shape[0], q.shape[1], k.shape[1]
    if not broadcasts(mask.shape, full):
        raise ValueError(
            f"mask is {tuple(mask.shape)}, which does not broadcast to (B, L, S) = {full}. "
            "A padding mask is (B, 1, S)."
        )
    return (mask == 0).to(q.device)[(None,) * (3 - mask.dim())].expand(-1, -1, full[2])


def _split_mask(mask: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The keys (B,S) that any query may see, and the allowed pairs (B|1,L,S) if rows can differ."""
    if mask is None:
        return None, None
    allowed = _allowed(mask, q, k)
    return allowed.any(1).expand(q.shape[0], -1), None if allowed.shape[1] == 1 else allowed


class ScaledDotProductAttention(Configured):
    """attn = dropout(softmax(q·k / temperature)), and output = attn·v.

    Args:
        temperature: Divides the scores; usually √E.
        hidden_dim: Not used.
        attn_dropout: The rate at which weights are dropped in training.
    """

    def __init__(
        self, temperature: float, hidden_dim: int | None = None, attn_dropout: float = 0.1
    ) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature!r}, but must be positive.")
        self.temperature = temperature
        self.dropout = nn.Dropout(attn_dropout)
        self.softmax = nn.Softmax(dim=2)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        *,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """q (B,L,E), k (B,S,E) and v (B,S,D) give the output (B,L,D) and attn (B,L,S).

        The mask broadcasts to (B,L,S). With `need_weights=False`, attn is None and nothing L × S
        is stored; the tensors may then have an axis of heads before the last.
        """
        heads = "H" if not need_weights and q.dim() == 4 else ""
        Layout().floats(f"BL{heads}E", q=q).floats(f"BS{heads}E", k=k).floats(f"BS{heads}D", v=v)
        real, allowed = _split_mask(mask, q, k)
        if isinstance(self.temperature, Tensor):  # It may be learned.
            q, scale = q / self.temperature, 1.0
        else:
            scale = 1 / self.temperature
        if need_weights:
            attn = self.dropout(self._weights(q * scale, k, real, allowed))
            return attn @ without_padding(v, real), attn
        output = softmax_attention(
            *(x if heads else x.unsqueeze(2) for x in (q, k, v)),
            key_mask=real,
            mask=None if allowed is None else allowed[:, None],
            scale=scale,
            dropout=dropout_rate(self.dropout),
        )
        return output if heads else output.squeeze(2), None

    def _weights(self, q: Tensor, k: Tensor, real: Tensor | None, allowed: Tensor | None) -> Tensor:
        """Goes through the child `softmax`, which people hook or replace."""
        scores = q @ without_padding(k, real).mT
        softmax: Callable[[Tensor], Tensor] = self.softmax
        if real is None:
            return softmax(scores)
        allowed = real[:, None] if allowed is None else allowed
        # Not -inf, which would turn a wholly blocked row and its gradients into NaN.
        weights = softmax(scores.masked_fill_(~allowed, torch.finfo(scores.dtype).min))
        return weights.where(allowed, 0)


class MultiHeadAttention(Configured):
    """Projections, attention in `n_head` heads, then layer_norm(dropout(fc(heads)) + q).

    Args:
        n_head: The number of heads.
        d_model: The width of the inputs and the output.
        d_k: The width of a head's queries and keys.
        d_v: The width of a head's values.
        dropout: The rate after `fc`. The attention has a dropout of its own.
        attention: Any inner attention, such as `LinearAttention(d_k)`, to use instead of softmax.
    """

    def __init__(
        self,
        n_head: int,
        d_model: int,
        d_k: int,
        d_v: int,
        dropout: float = 0.1,
        *,
        attention: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.n_head = whole_number("n_head", n_head)
        self.d_k = whole_number("d_k", d_k)
        self.d_v = whole_number("d_v", d_v)
        self.w_qs = nn.Linear(d_model, self.n_head * self.d_k)
        self.w_ks = nn.Linear(d_model, self.n_head * self.d_k)
        self.w_vs = nn.Linear(d_model, self.n_head * self.d_v)
        for linear, width in (self.w_qs, d_k), (self.w_ks, d_k), (self.w_vs, d_v):
            nn.init.normal_(linear.weight, std=math.sqrt(2 / (d_model + width)))
        self._is_textbook = attention is None or isinstance(attention, ScaledDotProductAttention)
        self.attention: Callable[..., Any] = (
            ScaledDotProductAttention(math.sqrt(d_k)) if attention is None else attention
        )
        self.layer_norm = nn.LayerNorm(d_model)
        self.fc = nn.Linear(self.n_head * self.d_v, d_model)
        nn.init.xavier_normal_(self.fc.weight)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        *,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """q (B,L,d_model), and k and v (B,S,d_model), give (B,L,d_model) and attn (n_head·B,L,S).

        Row h·B + b of attn is head h of sample b. It is None with `need_weights=False`, or with an
        `attention` of your choice. The mask broadcasts to (B,L,S), and serves all heads.
        """
        Layout().floats("BLM", q=q).floats("BSM", k=k, v=v)
        if mask is not None and torch.is_grad_enabled() and not (is_tame(k) and is_tame(v)):
            real = _split_mask(mask, q, k)[0]  # NaN in padding would reach the weights' gradients.
            q, k, v = (tamed(x, real if x is k or x is v else None) for x in (q, k, v))
        heads = [
            project(linear, x).unflatten(2, (self.n_head, -1))
            for linear, x in ((self.w_qs, q), (self.w_ks, k), (self.w_vs, v))
        ]
        attn = None
        if not self._is_textbook:
            extra = {"inputs": q} if getattr(self.attention, "needs_input", False) else {}
            try:
                output = self.attention(*heads, *_mask_objects(mask, q, k), **extra)
            except ValueError as error:
                rename_arguments(error, attn_mask="mask", length_mask="a (B, 1, S) mask")
                raise
        elif need_weights:
            output, attn = self._attend_head_major(heads, mask)
        else:
            output, _ = self.attention(*heads, mask=mask, need_weights=False)
        return self.layer_norm(self.dropout(project(self.fc, output.flatten(2))) + q), attn

    def _attend_head_major(self, heads: list[Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, _ = heads
        if mask is not None and len(_allowed(mask, q, k)) != 1:
            mask = mask.repeat(self.n_head, 1, 1)
        output, attn = self.attention(*(x.movedim(2, 0).flatten(0, 1) for x in heads), mask=mask)
        return output.unflatten(0, (self.n_head, q.shape[0])).movedim(0, 2), attn


def _mask_objects(mask: Tensor | None, q: Tensor, k: Tensor) -> tuple[BaseMask, BaseMask, BaseMask]:
    """attn_mask, query_lengths and key_lengths.

    Many attentions take only padding and causality, so those are recognised in a dense mask.
    """
    attn_mask: BaseMask | None = None
    real = None
    if mask is not None and (allowed := _allowed(mask, q, k)).shape[1] == 1:
        real = allowed[:, 0]
    elif mask is not None and allowed.numel():
        pattern = find_pattern(allowed[:, None], bands=False)
        if pattern is None or (pattern.causal and q.shape[1] != k.shape[1]):
            attn_mask, real = FullMask(allowed), allowed.any(1)
        else:
            real = pattern.key_mask
            attn_mask = TriangularCausalMask(q.shape[1], q.device) if pattern.causal else None
    real = None if real is None else real.expand(k.shape[:2])
    # Keys that every row blocks alike are padding; in self attention, so are their queries.
    real_queries = real if attn_mask is None and q is k else None
    return (
        mask_or_unspecified(attn_mask, "mask", q, k),
        mask_or_all(real_queries, "mask", q.shape[0], q),
        mask_or_all(real, "mask", k.shape[0], k),
    )


class GlobalGate(Configured):
    """A sentence-wide memory, carried from one layer of a network to the next (Gui et al. 2019).

    Args:
        hidden_dim: The width of the layers and of the memory.
        attention: Any inner attention to use instead of softmax; a linear one makes this O(L).
    """

    def __init__(self, hidden_dim: int, *, attention: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        self.hidden_dim = hidden_dim
        self.head = 1
        self.self_attention = MultiHeadAttention(
            self.head, hidden_dim, hidden_dim, hidden_dim, attention=attention
        )
        self.G2Gupdategate = nn.Linear(2 * hidden_dim, hidden_dim)

    def forward(
        self,
        layer_output: Tensor,
        global_matrix: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The new memory: z·a + (1 − z)·global_matrix, or a alone if there is no memory yet.

        a is the self attention of layer_output, and z = σ(G2Gupdategate([a, global_matrix])). All
        are (B,L,hidden_dim). The mask (B,L) is true for padding, which stays out of the memory.
        """
        sizes = Layout()
        sizes["M"] = self.hidden_dim
        sizes.floats("BLM", layer_output=layer_output, global_matrix=global_matrix)
        x = layer_output
        if mask is not None:
            if mask.shape != x.shape[:2]:
                raise ValueError(f"mask is {tuple(mask.shape)}, but must be {tuple(x.shape[:2])}.")
            x, mask = without_padding(x, mask == 0), mask[:, None]
        attended: Tensor = self.self_attention(x, x, x, mask, need_weights=False)[0]
        if global_matrix is None:
            return attended
        if mask is not None and torch.is_grad_enabled():
            global_matrix = tamed(global_matrix, mask[:, 0] == 0)
        gate = project(self.G2Gupdategate, torch.cat([attended, global_matrix], 2)).sigmoid()
        return gate * attended + (1 - gate) * global_matrix
