"""Carrying the state along each sequence, in several parts at once if the GPU would be idle."""

from collections.abc import Mapping

from torch import Tensor, cat

from ..._support.autocast import without_autocast
from . import _launch, _scan_kernels
from ._launch import tile_for, tiles
from ._rows import ABSENT, Rows, rows, state_rows
from ._scan_kernels import Corrections, Writes
from ._scan_plan import Plan

_FEWEST_PARTS = 3  # Two walks over halves take as long as one over the whole.
_FEWEST_CHUNKS_PER_PART = 8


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


def walk(
    plan: Plan, start: Tensor, writes: Writes | None, corrections: Corrections | None, reverse: bool
) -> tuple[Rows, Rows, Tensor]:
    """The states that the chunks read, the residuals times beta (or else v), and the end state.

    When too few programs would walk, each sequence is split into parts. A first walk finds what
    each part does to a state, which gives every part its start for the second.
    """
    configs = plan.configs("walk" if corrections is None else "delta walk")
    whole = tile_for(plan.width)

    def programs(tile: Mapping[str, int], columns: int) -> int:
        per_state = tiles(plan.width, tile.get("E", whole)) * tiles(columns, tile["D"])
        return plan.sequences * plan.key_heads * per_state

    def run(starts: Tensor, states: Rows | None = None, residuals: Rows | None = None) -> Tensor:
        ends = starts.new_empty(starts.shape)
        plan.launch(
            _scan_kernels.walk,
            lambda tile: len(starts) * programs(tile, starts.shape[4]),
            configs,
            writes=writes,
            corrections=corrections,
            fades=plan.fades,
            starts=state_rows(starts),
            ends=state_rows(ends),
            states=states,
            residuals=residuals,
            count=plan.sequences,
            parts=len(starts),
            REVERSE=reverse,
            GROUP=plan.group if reverse else 1,
            **({} if corrections is None else {"E": whole}),
        )
        return ends

    parts = min(
        _launch.processors(plan.device) // max(programs(configs[0].kwargs, plan.columns), 1),
        plan.chunks // max(plan.sequences * _FEWEST_CHUNKS_PER_PART, 1),
    )
    starts, ends = start[None], None
    if parts >= _FEWEST_PARTS:
        additive = plan.fades is None and corrections is None
        # Columns that start as the identity and are given no values end as the M of their part.
        probes = start.new_zeros(
            parts, *start.shape[:3], plan.columns + plan.width * (not additive)
        )
        probes[0, ..., : plan.columns] = start
        probes[..., plan.columns :].diagonal(0, 3, 4).fill_(1)
        ends = run(probes).cumsum(0) if additive else _compose(run(probes), plan.columns)
        starts = cat([starts, ends[:-1]])
    if not plan.call.causal:
        end = (run(starts) if ends is None else ends)[-1]
        return state_rows(end), plan.v, end
    states = state_rows(plan.scratch(plan.chunks, *start.shape[1:]))
    if corrections is None:
        return states, plan.v, run(starts, states)[-1]
    residuals = plan.scratch(*plan.call.v.shape)
    return states, rows(residuals, gain=plan.beta), run(starts, states, rows(residuals))[-1]


def walk_forward(plan: Plan) -> tuple[Rows, Rows, Tensor]:
    call = plan.call
    start = plan.joined(call.memory, call.key_sum)
    if call.beta is not None:
        return walk(plan, start, None, plan.corrections(plan.v, reverse=False), reverse=False)
    ones = rows(call.k.new_ones(()).expand(call.k.shape[:3])) if plan.has_key_sum else ABSENT
    return walk(plan, start, Writes(plan.outward_k, plan.v, ones), None, reverse=False)
