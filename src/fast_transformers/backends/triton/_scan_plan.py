# mypy: disable-error-code="import-untyped"
"""One scan call as the kernels see it, and the launches that cover all of its chunks at once."""

from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from ..calls import NORM_EPSILON, Scan
from . import _chunk_kernels, _configs, _launch, _scan_gradients, _scan_kernels
from ._chunks import count_chunks, sequences_of
from ._configs import UNTUNED, Configs
from ._launch import Grid, tile_for, tiles
from ._products import precision_for, row_dots
from ._rows import ABSENT, Rows, rows, state_rows
from ._scan_gradients import Reading
from ._scan_kernels import Corrections

_KEY_SUM_COLUMNS = 16  # One is used. The others keep the rows of a state aligned.
_CHUNK = 64
_CHANNELS, _FEW_CHANNELS = 32, 16  # The tile of `gradients`, and where it has the most terms.


class Plan:
    """A call with as many keys as queries, and what each of its chunks gives alone."""

    def __init__(self, call: Scan, precision: str | None = None) -> None:
        self.call, self.device = call, call.q.device
        batch, _, self.key_heads, self.width = call.k.shape
        self.group, self.value_width = call.q.shape[2] // self.key_heads, call.v.shape[3]
        self.sequences = batch if call.cu_seqlens is None else len(call.cu_seqlens) - 1
        # Sums outgrow float16. TF32 has the same digits, and the range of float32.
        usual = "tf32" if call.q.dtype == torch.float16 else precision_for(call.q.dtype)
        self.precision = precision or usual
        self.narrow = self.precision == "bf16"
        self.per_channel = call.log_decay is not None and call.log_decay.shape[3] > 1
        # The more terms `gradients` has, the shorter the chunk whose tiles fit the registers.
        gated_delta = call.beta is not None and call.log_decay is not None
        self.size = (
            _CHUNK // (2 if self.per_channel or gated_delta else 1) // (1 if self.narrow else 2)
        )
        self.chunks = count_chunks(call.q, call.cu_seqlens, self.size)
        self.levels = self.size.bit_length() - 1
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

        self.inward_q, self.inward_k, self.outward_k = self.q, self.k, self.k
        self.fades: Rows | None = None
        self.weights: Rows | None = None
        self.key_weights: Rows | None = None
        if self.decay is not None:
            self._fade(self.decay)
        elif self.beta is not None:  # Its walk has no registers left to scale keys as they load.
            self._fade(rows(self.beta.new_zeros(()).expand(self.beta.shape)))
        if call.causal:
            self.weights = self._weigh(self.q, self._per_pair(self.q))
        if self.beta is not None:
            self._couple(rows(self.beta))

    def configs(self, name: str) -> Configs:
        return _configs.for_scan(name, self.width, self.value_width, self.narrow)

    def launch(self, kernel: Any, grid: Grid, configs: Configs, **arguments: Any) -> None:
        sequences = sequences_of(self.call.q, self.call.cu_seqlens)
        shared = {"sequences": sequences, "SIZE": self.size, "PRECISION": self.precision}
        _launch.launch(kernel, self.device, grid, configs, **shared, **arguments)

    def scratch(self, *shape: int, wide: bool = False) -> Tensor:
        """Room for numbers that only go into products, and need no more digits than those."""
        dtype = torch.bfloat16 if self.narrow and not wide else torch.float32
        return torch.empty(shape, dtype=dtype, device=self.device)

    def joined(self, memory: Tensor | None, key_sum: Tensor | None) -> Tensor:
        """The two parts of a state, or of its gradient, as one matrix (B,G,E,columns)."""
        shape = self.sequences, self.key_heads, self.width, self.columns
        state = torch.zeros(shape, dtype=torch.float32, device=self.device)
        if memory is not None:
            state[..., : self.value_width] = memory
        if key_sum is not None and self.has_key_sum:
            state[..., self.value_width] = key_sum
        return state

    def _features(self, x: Tensor, real: Tensor | None) -> Rows:
        plain = rows(x, real=real, elu=self.call.feature == "elu")
        if self.call.feature != "unit":
            return plain
        return plain._replace(gain=(row_dots(plain, plain) + NORM_EPSILON).rsqrt())

    def _per_pair(self, x: Rows, wide: bool = False) -> Rows:
        """Room for a number between each row of x and every token of its chunk."""
        return rows(self.scratch(*x.data.shape[:3], self.size, wide=wide))

    def _fade(self, decay: Rows) -> None:
        tile = tile_for(self.width, self.size)

        def run(x: Rows, inward: Rows | None, outward: Rows | None, fades: Rows | None) -> None:
            self.launch(
                _chunk_kernels.fade,
                lambda _: self.chunks * x.heads * tiles(self.width, tile),
                UNTUNED,
                x=x,
                decay=decay,
                inward=inward,
                outward=outward,
                fades=fades,
                key_heads=self.key_heads,
                E=tile,
            )

        self.inward_q = rows(self.scratch(*self.call.q.shape))
        self.outward_k = rows(self.scratch(*self.call.k.shape))
        if self.beta is not None:  # Only under the delta rule does a key read the state.
            self.inward_k = rows(self.scratch(*self.call.k.shape))
        self.fades = state_rows(self.scratch(self.chunks, self.key_heads, self.width, 1, wide=True))
        run(self.q, self.inward_q, None, None)
        run(self.k, None if self.beta is None else self.inward_k, self.outward_k, self.fades)

    def _weigh(self, q: Rows, weights: Rows) -> Rows:
        self.launch(
            _chunk_kernels.weigh,
            lambda _: self.chunks * q.heads,
            self.configs("weigh per channel" if self.per_channel else "weigh"),
            q=q,
            k=self.k,
            decay=self.decay,
            weights=weights,
            LEVELS=self.levels,
        )
        return weights

    def _couple(self, beta: Rows) -> None:
        self.key_weights = self._weigh(self.k, self._per_pair(self.k, wide=True))
        self._coupled = beta, self._per_pair(self.k)
        self.launch(
            _chunk_kernels.couple,
            lambda _: self.chunks * self.key_heads,
            UNTUNED,
            weights=self.key_weights,
            beta=beta,
            couplings=self._coupled[1],
            LEVELS=self.levels,
        )

    def corrections(self, targets: Rows, reverse: bool) -> Corrections:
        """What the delta rule writes."""
        if reverse:
            return Corrections(self.outward_k, self.inward_k, targets, *self._coupled)
        return Corrections(self.inward_k, self.outward_k, targets, *self._coupled)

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
        self.launch(
            _scan_kernels.read,
            lambda tile: self.chunks * output.heads * tiles(self.value_width, tile["D"]),
            self.configs("read"),
            readers=self.outward_k if reverse else self.inward_q,
            states=states,
            weights=self.weights,
            values=values,
            output=output,
            denominators=denominators,
            scale=scale,
            eps=self.call.eps,
            REVERSE=reverse,
            GROUP=self.group,
        )

    def reading(
        self, dy: Rows, d_total: Any, values: Rows, weights: Rows | None, lag: int = 0
    ) -> Reading:
        """The gradients of tokens that read the keys j ≤ i − lag of their chunk with `weights`."""
        if weights is None:
            return Reading(dy, d_total, ABSENT, ABSENT, constexpr(lag))
        decay, d_decay = None if self.per_channel else self.decay, ABSENT
        if decay is not None:
            d_decay = rows(self.scratch(*dy.data.shape[:3], wide=True), real=self.call.key_mask)
        reading = Reading(dy, d_total, self._per_pair(dy), d_decay, constexpr(lag))
        self.launch(
            _scan_gradients.weight_gradients,
            lambda _: self.chunks * dy.heads,
            self.configs("weight gradients"),
            reading=reading,
            values=values,
            weights=weights,
            decay=decay,
        )
        return reading

    def gradients(
        self, reading: Reading, recall: Reading | None, values: Rows, states: Rows, d_states: Rows
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Those of q, k and the log-decay. For q and k of unit length, they are not final yet."""
        call, d_decay = self.call, None
        # Not tuned: the layout of `d_decay` depends on it.
        crowded = self.per_channel or (recall is not None and self.decay is not None)
        tile = tile_for(self.width, _FEW_CHANNELS if crowded else _CHANNELS)
        dtype = torch.float32 if call.feature == "unit" else call.q.dtype
        dq, dk = (x.new_empty(x.shape, dtype=dtype) for x in (call.q, call.k))
        if call.log_decay is not None and self.per_channel:
            d_decay = call.log_decay.new_empty(call.k.shape)
        elif call.log_decay is not None:
            d_decay = self.scratch(*call.k.shape[:3], tiles(self.width, tile), wide=True)
        self.launch(
            _scan_gradients.gradients,
            lambda _: self.chunks * self.key_heads * tiles(self.width, tile),
            self.configs("crowded gradients" if crowded else "gradients"),
            q=self.q,
            k=self.k,
            values=values,
            decay=self.decay,
            states=states,
            d_states=d_states,
            reading=reading,
            recall=recall,
            dq=rows(dq),
            dk=rows(dk, real=call.key_mask),
            d_decay=None if d_decay is None else rows(d_decay, real=call.key_mask),
            CAUSAL=call.causal,
            GROUP=self.group,
            LEVELS=self.levels,
            E=tile,
        )
        if d_decay is not None and not self.per_channel:
            terms = [d_decay, reading.d_decay.data[..., 0].unflatten(2, (self.key_heads, -1))]
            terms += [] if recall is None else [recall.d_decay.data]
            d_decay = torch.cat(terms, 3).sum(3, keepdim=True)
        return dq, dk, d_decay
