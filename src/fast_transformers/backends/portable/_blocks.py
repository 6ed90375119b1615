"""Softmax's queries in blocks, so that only one block's scores exist at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._support import devices
from ..._support.torch_internals.tracing import exporting_onnx
from ..calls import Softmax, sequences

_CPU_SCORES = 1 << 21  # In one block, which then stays in cache.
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
        """This block's views of q, k, v, the mask and the sinks, or of their gradients."""
        *sequential, mask, sinks = tensors
        spans = self.rows, self.columns, self.columns
        views = [x if x is None else x[:, span] for x, span in zip(sequential, spans, strict=True)]
        return [*views, mask if mask is None else self.part_of_mask(mask), sinks]

    def of(self, call: Softmax) -> Softmax:
        """The call with its tensors cut down to this block."""
        parts = (*self.parts(call[:5]), *call[5:])
        return Softmax._make(parts)._replace(
            key_mask=None if call.key_mask is None else call.key_mask[:, self.columns],
            groups=None if call.groups is None else call.groups[:, :, self.rows],
        )


def whole(call: Softmax) -> Block:
    return Block(slice(0, call.q.shape[1]), slice(0, call.k.shape[1]))


def blocks(call: Softmax) -> Iterator[Block]:
    """Blocks that cover the queries in order; at least one."""
    batch, length, heads, width = call.q.shape
    keys = call.k.shape[1]
    if exporting_onnx() or length == 0:  # A loop would freeze the length into the graph.
        yield whole(call)
        return
    budget = devices.budget(call.q, _CPU_SCORES)
    lists = None if call.has_several_groups else call.indices
    per_query = keys if lists is None else lists.shape[3] * width
    step = budget // max(1, batch * heads * per_query)
    if lists is None and call.first is not None and call.last is not None:
        reach = max(call.last - call.first + 1, 1)  # A block sees `step + reach` keys.
        step = max(step, min(reach, budget // max(1, batch * heads * 2 * reach)))
    step = max(step, _FEWEST_ROWS)
    for start, stop in sequences(call.cu_seqlens, length):
        for row in range(start, stop, step):
            end = min(row + step, stop)
            low, high = (0, keys) if call.cu_seqlens is None else (start, stop)
            if lists is None and call.first is not None:
                low = min(max(low, row + call.first), high)
            if lists is None and call.last is not None:
                high = max(min(high, end + call.last), low)
            yield Block(slice(row, end), slice(low, high))
