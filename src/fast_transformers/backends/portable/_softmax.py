"""Softmax attention, one block of queries at a time. On a GPU a block spans many `tiles`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._support.autocast import without_autocast
from ..._support.torch_internals.tracing import exporting_onnx
from ..calls import Softmax, accumulation_dtype, or_zeros
from ..tiles import Tiles, tilings, untiled
from ._autograd import differentiate, flagged, pull_back
from ._blocks import Block, blocks, whole
from ._int8_softmax import ByteKeys, rounded_call
from ._scores import Keys, block_scores


def _log_sum_exp(peak: Tensor, total: Tensor) -> Tensor:
    """Contiguous (N,L,H) from the results (N,H,L); −∞ in an empty row."""
    empty = total == 0
    lse = torch.where(empty, -torch.inf, peak + torch.where(empty, 1, total).log())
    return lse.mT.contiguous()


def _exponentials(scores: Tensor, call: Softmax) -> tuple[Tensor, Tensor, Tensor]:
    """exp(scores − peak), the peak and the sum of each row. An empty row gives zeros."""
    # The peak's gradient is 0 but for rounding, and cancels that of a weight of 1 exactly.
    source = scores if call.magnifies else scores.detach()
    if scores.shape[3] == 0:
        peak = source.sum(3, keepdim=True) - torch.inf
    else:
        peak = source.amax(3, keepdim=True)
    if call.sinks is not None:
        peak = peak.maximum(call.sinks.detach()[:, None, None])
    peak = torch.where(peak == -torch.inf, 0, peak)
    exponentials = (scores - peak).exp()
    total = exponentials.sum(3, keepdim=True)
    if call.sinks is not None:
        total = total + (call.sinks[:, None, None] - peak).exp()
    return exponentials, peak, total


def softmax_weights(call: Softmax) -> Tensor:
    """The normalised weights (N,H,L,S), before dropout."""
    with without_autocast(call.q):
        exponentials, _, total = _exponentials(block_scores(call, whole(call)), call)
        return (exponentials / torch.where(total == 0, 1, total)).to(call.q.dtype)


def _attend(call: Softmax, block: Block, origins: Tensor | None) -> list[Tensor]:
    """Like `_forward`, for a call that is cut down to `block`."""
    keys = (ByteKeys if call.int8 else Keys)(call, block)
    exponentials, peak, total = _exponentials(keys.scores(), call)
    output = keys.average(exponentials, origins) / torch.where(total == 0, 1, total)
    peak, total = peak[..., 0], total[..., 0]
    lse = _log_sum_exp(peak, total) if call.return_lse else total.detach().mT  # Then unused.
    return [output.transpose(1, 2), lse, peak.detach().mT, total.detach().mT]


def _tile_origins(call: Softmax, origins: Tensor | None, tiles: Tiles) -> Tensor | None:
    """Dropout follows the positions in the whole call, however that is cut. See `Keys.average`."""
    if call.seed is None:
        return None
    if origins is None:
        origins = pad(torch.arange(call.q.shape[0], device=call.q.device)[:, None], (0, 2))
    starts = tiles.queries.positions[:, 0]
    steps = torch.stack([torch.zeros_like(starts), starts, starts + tiles.shift], 1)
    return (origins[:, None] + steps).flatten(0, 1)


def _forward(call: Softmax, origins: Tensor | None = None) -> list[Tensor]:
    """The output (N,L,H,D), then the lse, the peaks and the totals (N,L,H); all wide."""
    if not exporting_onnx() and (found := tilings(call)):
        pieces = [_forward(tiles.of(call), _tile_origins(call, origins, tiles)) for tiles in found]
        return [untiled(parts, found, call) for parts in zip(*pieces, strict=True)]
    pieces = [_attend(block.of(call), block, origins) for block in blocks(call)]
    return [torch.cat(parts, 1) for parts in zip(*pieces, strict=True)]


def softmax(call: Softmax) -> tuple[Tensor, ...]:
    with without_autocast(call.q):
        output, lse, peak, total = _forward(rounded_call(call) if call.int8 else call)
    wide = (output if call.keep_wide else output[:0]).detach()
    rest = lse if call.return_lse else lse[:0], peak.mT, total.mT, wide
    copies = (x.clone(memory_format=torch.contiguous_format) for x in rest)
    return output.contiguous().to(call.q.dtype), *copies


def _widened(call: Softmax) -> Softmax:
    wide = accumulation_dtype(call.q.dtype)
    return call._replace(q=call.q.to(wide), k=call.k.to(wide), v=call.v.to(wide))


def _backward(
    call: Softmax,
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
    origins: Tensor | None = None,
) -> list[Tensor]:
    """Wide gradients. It differentiates one block at a time, so only that one's weights exist."""
    wide = accumulation_dtype(call.q.dtype)
    totals = [
        x.new_zeros(x.shape, dtype=wide) if x is not None and flag else None
        for x, flag in zip(call[:5], needed, strict=True)
    ]

    def add(views: Sequence[Tensor | None], pieces: Sequence[Tensor]) -> None:
        for total, piece in zip(flagged(views, needed), pieces, strict=True):
            total += piece

    def tiled_inputs(tiles: Tiles, call: Softmax) -> list[Tensor]:
        return flagged(tiles.of(call), needed)

    found = tilings(call)
    call = _widened(call) if found else call
    for tiles in found:
        own = [x if x is None else tiles.queries.take(x) for x in gradients]
        inner = _backward(tiles.of(call), own, needed, _tile_origins(call, origins, tiles))
        add(totals, pull_back(partial(tiled_inputs, tiles), call, inner, needed))
    for block in [] if found else blocks(call):
        own = [x if x is None else x[:, block.rows].to(wide) for x in gradients]
        attend = partial(_attend, block=block, origins=origins)
        add(block.parts(totals), differentiate(attend, _widened(block.of(call)), own, needed))
    return flagged(totals, needed)


def softmax_backward(
    call: Softmax,
    results: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    empty = results[3].mT == 0
    dy = torch.where(empty[..., None], 0, or_zeros(gradients[0], results[0]))
    d_lse = gradients[1] if call.return_lse else None
    found = _backward(call, [dy, None if d_lse is None else torch.where(empty, 0, d_lse)], needed)
    return [total.to(x.dtype) for total, x in zip(found, flagged(call, needed), strict=True)]
