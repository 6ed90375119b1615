"""The tiles and launches of one scan call, for its forward and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from ..._autocast import without_autocast
from ..calls import NORM_EPSILON, Scan
from . import _launch
from . import _scan_kernels as kernels
from ._launch import tile_for, tiles
from ._products import precision_for, row_dots
from ._rows import ABSENT, Rows, cut, rows
from ._scan_kernels import Corrections, Writes

_KEY_SUM_COLUMNS = 16  # One is used. The others keep the rows of a state aligned.
_FEWEST_CHUNKS_PER_PART = 8


def state_rows(states: Tensor) -> Rows:
    """States (..., G, E, columns) as a kernel argument."""
    return rows(states.flatten(0, -4).transpose(1, 2))


def _compose(maps: Tensor, columns: int) -> Tensor:
    """The state after each part, from each part's map S → M·S + B, given as (B, M) side by side.

    The first part's B is already its final state. Every round doubles the parts that a map covers.
    """
    reach = 1
    with without_autocast(maps):
        while reach < len(maps):
            joined = maps[reach:, ..., columns:] @ maps[:-reach]
            joined[..., :columns] += maps[reach:, ..., :columns]
            maps[reach:] = joined
            reach *= 2
    return maps[..., :columns]


class Plan:
    """A call with as many keys as queries, described for the kernels."""

    def __init__(self, call: Scan) -> None:
        self.call, self.device = call, call.q.device
        batch, _, self.key_heads, self.width = call.k.shape
        self.value_width = call.v.shape[3]
        self.sequences = batch if call.cu_seqlens is None else len(call.cu_seqlens) - 1
        # Sums outgrow float16. TF32 has the same digits, and the range of float32.
        self.precision = "tf32" if call.q.dtype == torch.float16 else precision_for(call.q.dtype)
        narrow = self.precision == "bf16"
        self.operand_dtype = torch.bfloat16 if narrow else torch.float32
        self.size = 64 if narrow else 32  # of a chunk, and the most for a tile's side
        self.chunks, self.count = cut(call.q, call.cu_seqlens, self.size)
        self.levels = self.size.bit_length() - 1
        self.channel_tile = tile_for(self.width, self.size)
        self.column_tile = tile_for(self.value_width, self.size)
        self.has_key_sum = call.normalize or call.key_sum is not None
        self.has_key_sum |= call.return_state and call.beta is None
        self.columns = self.value_width + _KEY_SUM_COLUMNS * self.has_key_sum

        real = call.key_mask
        self.q, self.k = self._features(call.q, None), self._features(call.k, real)
        self.v = rows(call.v, real=real)
        self.decay = None if call.log_decay is None else rows(call.log_decay, real=real)
        self.beta = None if call.beta is None else call.beta.float()
        if self.beta is not None and real is not None:
            self.beta = torch.where(real[..., None], self.beta, 0)

    def _features(self, x: Tensor, real: Tensor | None) -> Rows:
        plain = rows(x, real=real, elu=self.call.feature == "elu")
        if self.call.feature != "unit":
            return plain
        return plain._replace(gain=(row_dots(plain, plain) + NORM_EPSILON).rsqrt())

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        shared = {"decay": self.decay, "chunks": self.chunks, "PRECISION": self.precision}
        # Pipelining keeps a copy of each load per stage, for which shared memory has no room.
        _launch.launch(kernel, self.device, programs, **shared, **arguments, num_stages=1)

    def scratch(self, *shape: int) -> Tensor:
        """Room for numbers that only go into products, and need no more digits than those."""
        return torch.empty(shape, dtype=self.operand_dtype, device=self.device)

    def joined(self, memory: Tensor | None, key_sum: Tensor | None) -> Tensor:
        """The two parts of a state, or of its gradient, as one matrix (B,G,E,columns)."""
        shape = self.sequences, self.key_heads, self.width, self.columns
        state = torch.zeros(shape, dtype=torch.float32, device=self.device)
        if memory is not None:
            state[..., : self.value_width] = memory
        if key_sum is not None and self.has_key_sum:
            state[..., self.value_width] = key_sum
        return state

    def corrections(self) -> Corrections | None:
        """What the delta rule writes, going forward."""
        if self.beta is None:
            return None
        beta, couplings = rows(self.beta), rows(self.scratch(*self.beta.shape, self.size))
        options = {"couplings": couplings, "LEVELS": self.levels, "TILE": self.channel_tile}
        self.launch(kernels.couple, self.count * self.key_heads, k=self.k, beta=beta, **options)
        return Corrections(self.k, self.v, beta, couplings)

    def walk(
        self, start: Tensor, writes: Writes | None, corrections: Corrections | None, reverse: bool
    ) -> tuple[Rows, Rows, Tensor]:
        """The states that the chunks read, the residuals times beta (or else v), and the end state.

        When too few programs would walk, each sequence is split into parts. A first walk finds
        what each part does to a state, which gives every part its start for the second.
        """
        channel_tile, column_tile = self.channel_tile, self.column_tile
        if corrections is not None:
            channel_tile, column_tile = (
                tile_for(self.width),
                tile_for(self.value_width, self.size // 2),
            )
        programs_per_column_tile = self.sequences * self.key_heads * tiles(self.width, channel_tile)

        def run(
            starts: Tensor, states: Rows | None = None, residuals: Rows | None = None
        ) -> Tensor:
            ends = starts.new_empty(starts.shape)
            self.launch(
                kernels.walk,
                len(starts) * programs_per_column_tile * tiles(starts.shape[4], column_tile),
                writes=writes,
                corrections=corrections,
                starts=state_rows(starts),
                ends=state_rows(ends),
                states=states,
                residuals=residuals,
                sequences=self.sequences,
                parts=len(starts),
                REVERSE=reverse,
                E=channel_tile,
                D=column_tile,
            )
            return ends

        programs = programs_per_column_tile * tiles(self.columns, column_tile)
        parts = min(
            _launch.processors(self.device) // max(programs, 1),
            self.count // max(self.sequences * _FEWEST_CHUNKS_PER_PART, 1),
        )
        starts = start[None]
        if parts > 1:
            additive = self.decay is None and corrections is None
            # Columns that start as the identity and are given no values end as the M of their part.
            probes = start.new_zeros(
                parts, *start.shape[:3], self.columns + self.width * (not additive)
            )
            probes[0, ..., : self.columns] = start
            probes[..., self.columns :].diagonal(0, 3, 4).fill_(1)
            ends = run(probes).cumsum(0) if additive else _compose(run(probes), self.columns)
            starts = torch.cat([starts, ends[:-1]])
        if not self.call.causal:
            end = (ends if parts > 1 else run(starts))[-1]
            return state_rows(end), self.v, end
        states = state_rows(self.scratch(self.count, *start.shape[1:]))
        if corrections is None:
            return states, self.v, run(starts, states)[-1]
        residuals = self.scratch(*self.call.v.shape)
        return states, rows(residuals, gain=self.beta), run(starts, states, rows(residuals))[-1]

    def walk_forward(self, corrections: Corrections | None) -> tuple[Rows, Rows, Tensor]:
        call, writes = self.call, None
        if corrections is None:
            ones = rows(call.k.new_ones(()).expand(call.k.shape[:3]))
            writes = Writes(self.k, self.v, ones if self.has_key_sum else ABSENT)
        return self.walk(self.joined(call.memory, call.key_sum), writes, corrections, False)

    def read(
        self,
        values: Rows,
        states: Rows | None,
        output: Rows,
        *,
        denominators: Rows | None = None,
        scale: float = 1.0,
        reverse: bool = False,
    ) -> None:
        tile = tile_for(self.value_width, 2 * self.size)
        self.launch(
            kernels.read,
            self.count * output.heads * tiles(self.value_width, tile),
            q=self.q,
            k=self.k,
            values=values,
            states=states,
            output=output,
            denominators=denominators,
            scale=scale,
            eps=self.call.eps,
            CAUSAL=self.call.causal,
            REVERSE=reverse,
            LEVELS=self.levels,
            E=self.channel_tile,
            D=tile,
        )
