"""Softmax attention, one block of queries at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._autocast import without_autocast
from ..._tracing import exporting_onnx
from ..calls import Softmax, accumulation_dtype, sequences
from ._autograd import differentiate, flagged
from ._dropout import random_bits

# Elements in a block's scores: within cache on a CPU, and enough to occupy an accelerator.
_CPU_BUDGET, _DEVICE_BUDGET = 1 << 21, 1 << 26
_FEWEST_ROWS = 32


class Block(NamedTuple):
    """Some queries, and the run of keys that they might see."""

    rows: slice
    columns: slice

    def part_of_mask(self, mask: Tensor) -> Tensor:
        rows = self.rows if mask.shape[2] != 1 else slice(None)
        columns = self.columns if mask.shape[3] != 1 else slice(None)
        return mask[:, :, rows, columns]

    def parts(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """This block's views of q, k, v and the mask, or of their gradients."""
        *sequential, mask = tensors
        spans = self.rows, self.columns, self.columns
        views = [x if x is None else x[:, span] for x, span in zip(sequential, spans, strict=True)]
        return [*views, mask if mask is None else self.part_of_mask(mask)]

    def of(self, call: Softmax) -> Softmax:
        """The call with its tensors cut down to this block."""
        parts = (*self.parts(call[:4]), *call[4:])
        return Softmax._make(parts)._replace(
            key_mask=None if call.key_mask is None else call.key_mask[:, self.columns],
            groups=None if call.groups is None else call.groups[:, :, self.rows],
        )


def _whole(call: Softmax) -> Block:
    return Block(slice(0, call.q.shape[1]), slice(0, call.k.shape[1]))


def blocks(call: Softmax) -> Iterator[Block]:
    """Blocks that cover the queries in order; at least one."""
    batch, length, heads, width = call.q.shape
    keys = call.k.shape[1]
    if exporting_onnx() or length == 0:  # A loop would freeze the length into the graph.
        yield _whole(call)
        return
    budget = _CPU_BUDGET if call.q.is_cpu else _DEVICE_BUDGET
    per_query = keys if call.indices is None else call.indices.shape[3] * width
    step = budget // max(1, batch * heads * per_query)
    if call.indices is None and call.first is not None and call.last is not None:
        reach = max(call.last - call.first + 1, 1)  # A block sees `step + reach` keys.
        step = max(step, min(reach, budget // max(1, batch * heads * 2 * reach)))
    step = max(step, _FEWEST_ROWS)
    for start, stop in sequences(call.cu_seqlens, length):
        for row in range(start, stop, step):
            end = min(row + step, stop)
            low, high = (0, keys) if call.cu_seqlens is None else (start, stop)
            if call.indices is None and call.first is not None:
                low = min(max(low, row + call.first), high)
            if call.indices is None and call.last is not None:
                high = max(min(high, end + call.last), low)
            yield Block(slice(row, end), slice(low, high))


class _Keys:
    """The keys of a block's queries: one run for all of them, or a list for each."""

    def __init__(self, call: Softmax, block: Block) -> None:
        self.call, device = call, call.q.device
        self.batch, self.length, self.heads, _ = call.q.shape
        self.queries = (torch.arange(self.length, device=device) + block.rows.start)[:, None]
        self.samples = torch.arange(self.batch, device=device)[:, None, None, None]
        self.head_numbers = torch.arange(self.heads, device=device)[:, None, None]
        self.listed = None
        self.positions = torch.arange(call.k.shape[1], device=device) + block.columns.start
        if call.groups is not None and call.indices is not None:
            count = call.indices.shape[2]
            if count == 0 or call.k.shape[1] == 0:
                self.listed = call.indices.new_zeros(self.batch, self.heads, self.length, 0)
            else:
                groups = call.groups[..., None]
                listed = call.indices.take_along_dim(groups.clamp(0, count - 1), 2)
                self.listed = torch.where((groups >= 0) & (groups < count), listed, -1)
            self.positions = self.listed.clamp(min=0)

    def _rows(self, x: Tensor) -> Tensor:
        """Keys or values, wide and with padding zeroed: (N,G,S,·), or (N,H,L,K,·) if listed."""
        real = self.call.key_mask
        if self.listed is None:
            x = x if real is None else torch.where(real[:, :, None, None], x, 0)
            return x.transpose(1, 2).to(accumulation_dtype(x.dtype))
        # Not x[...], whose gradient is summed by racing threads and so differs from run to run.
        key_heads, width = x.shape[2:]
        positions = self.positions.unflatten(1, (key_heads, self.heads // key_heads)).flatten(2)
        x = x.transpose(1, 2).gather(2, positions[..., None].expand(-1, -1, -1, width))
        x = x.reshape(*self.positions.shape, width)
        used = self.listed >= 0
        used = used if real is None else used & real[self.samples, self.positions]
        return torch.where(used[..., None], x, 0).to(accumulation_dtype(x.dtype))

    def _times(self, left: Tensor, right: Tensor) -> Tensor:
        """(N,H,L,A) times the rows of the matching key head."""
        if self.listed is not None:
            return (left.unsqueeze(3) @ right).squeeze(3)
        key_heads = right.shape[1]
        grouped = left.unflatten(1, (key_heads, self.heads // key_heads))
        return torch.einsum("ngrla,ngab->ngrlb", grouped, right).flatten(1, 2)

    def _select(self, mask: Tensor) -> Tensor:
        """The entries of a 4-D mask that belong to these keys."""
        if self.listed is None:
            return mask
        full = mask.expand(self.batch, self.heads, self.length, self.call.k.shape[1])
        return full.gather(3, self.positions)

    def scores(self) -> Tensor:
        """(N,H,L,keys), wide; −inf where a key is not allowed."""
        call = self.call
        q = call.q.transpose(1, 2).to(accumulation_dtype(call.q.dtype)) * call.scale
        scores = self._times(q, self._rows(call.k).mT)
        rules = [] if self.listed is None else [self.listed >= 0]
        if call.first is not None:
            rules.append(self.positions >= self.queries + call.first)
        if call.last is not None:
            rules.append(self.positions <= self.queries + call.last)
        if call.key_mask is not None:
            rules.append(self._select(call.key_mask[:, None, None]))
        if call.mask is not None and call.mask.dtype == torch.bool:
            rules.append(self._select(call.mask))
        elif call.mask is not None:
            scores = scores + self._select(call.mask)
        if call.self_bias:
            scores = torch.where(self.positions == self.queries, scores + call.self_bias, scores)
        if not rules:
            return scores
        allowed = rules[0]
        for rule in rules[1:]:
            allowed = allowed & rule
        return torch.where(allowed, scores, -torch.inf)

    def average(self, weights: Tensor) -> Tensor:
        """(N,H,L,D): the weights, after dropout, times the values."""
        call = self.call
        if call.seed is not None:
            streams = self.samples * self.heads + self.head_numbers
            bits = random_bits(call.seed, streams, self.queries, self.positions)
            weights = weights * (bits >= call.dropout_threshold) * call.dropout_gain
        return self._times(weights, self._rows(call.v))


def block_scores(call: Softmax, block: Block) -> Tensor:
    """The masked scores (N,H,rows,columns) of one block of a whole call."""
    return _Keys(block.of(call), block).scores()


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(scores − peak), the peak and the sum of each row. An empty row gives zeros."""
    if scores.shape[3] == 0:
        peak = scores.detach().sum(3, keepdim=True)
    else:
        peak = scores.detach().amax(3, keepdim=True)
        peak = torch.where(peak == -torch.inf, 0, peak)
    exponentials = (scores - peak).exp()
    return exponentials, peak, exponentials.sum(3, keepdim=True)


def _attend(call: Softmax, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """The results of a call that is cut down to `block`."""
    keys = _Keys(call, block)
    exponentials, peak, total = _exponentials(keys.scores())
    output = keys.average(exponentials) / torch.where(total == 0, 1, total)
    return output.transpose(1, 2).to(call.q.dtype), peak[..., 0], total.detach()[..., 0]


def softmax_weights(call: Softmax) -> Tensor:
    """The normalised weights (N,H,L,S), before dropout."""
    with without_autocast(call.q):
        exponentials, _, total = _exponentials(block_scores(call, _whole(call)))
        return (exponentials / torch.where(total == 0, 1, total)).to(call.q.dtype)


def softmax(call: Softmax) -> tuple[Tensor, ...]:
    with without_autocast(call.q):
        pieces = [_attend(block.of(call), block) for block in blocks(call)]
    outputs, peaks, totals = zip(*pieces, strict=True)
    return torch.cat(outputs, 1).contiguous(), torch.cat(peaks, 2), torch.cat(totals, 2)


@torch.no_grad()  # An operator differentiates once, whatever mode it is called in.
def softmax_backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    """Differentiates one block at a time, so that only one block's weights exist."""
    wide = accumulation_dtype(call.q.dtype)
    totals = [
        x.new_zeros(x.shape, dtype=wide) if x is not None and flag else None
        for x, flag in zip(call[:4], needed, strict=True)
    ]
    if gradients[0] is not None:
        for block in blocks(call):
            part = block.of(call)
            part = part._replace(q=part.q.to(wide), k=part.k.to(wide), v=part.v.to(wide))
            gradient = gradients[0][:, block.rows].to(wide)
            found = differentiate(partial(_attend, block=block), part, [gradient], needed)
            for total, piece in zip(flagged(block.parts(totals), needed), found, strict=True):
                total += piece
    pairs = zip(flagged(totals, needed), flagged(call, needed), strict=True)
    return [total.to(x.dtype) for total, x in pairs]
