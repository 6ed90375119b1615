# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The tiles, warps and pipeline stages among which each kernel is tuned.

E is a tile of channels, and D one of the values' columns. The first entry of a list runs when
nothing may be timed, so it must fit the 99 KiB of shared memory that every GPU has. No entry may
spill registers at widths 64 and 128 in bfloat16: after a change, run scripts/triton-resources.
"""

from functools import cache

from triton import Config

from ._launch import tile_for

Configs = tuple[Config, ...]
Entry = tuple[dict[str, int], int, int]  # tiles, warps, stages

UNTUNED: Configs = (Config({}, num_warps=4, num_stages=1),)

_SCAN: dict[str, list[Entry]] = {
    "weigh": [({"E": 64}, 4, 2), ({"E": 32}, 4, 3)],
    "weigh per channel": [({"E": 32}, 4, 1)],
    "walk": [({"E": 64, "D": 64}, 4, 2), ({"E": 64, "D": 32}, 4, 3)],
    "delta walk": [({"D": 32}, 8, 2), ({"D": 16}, 8, 2)],
    "read": [({"E": 64, "D": 64}, 4, 2), ({"E": 32, "D": 128}, 8, 3)],
    "weight gradients": [({"D": 64}, 4, 2)],
    "gradients": [({"D": 32}, 4, 2)],
    "crowded gradients": [({"D": 32}, 8, 2)],
}

_SOFTMAX: dict[str, list[Entry]] = {
    "attend": [({"QUERIES": 64, "KEYS": 32}, 4, 2), ({"QUERIES": 128, "KEYS": 32}, 8, 3)],
    # A large scale multiplies rounding errors, so all three kernels must round a score alike.
    "magnified": [({"QUERIES": 16, "KEYS": 32}, 8, 1)],
    "query_gradients": [({"QUERIES": 16, "KEYS": 64}, 4, 2), ({"QUERIES": 32, "KEYS": 64}, 8, 2)],
    "key_gradients": [({"QUERIES": 64, "KEYS": 32}, 8, 2), ({"QUERIES": 64, "KEYS": 16}, 8, 2)],
}

_WIDEST_PIPELINED = 128  # Each stage keeps its own copy of the loads in shared memory.
_FLOAT32_TILE = 32
_MOST_REGISTERS = 255  # Unless told, ptxas spills a few to fit more blocks on a processor.


def _fitted(entries: list[Entry], limits: dict[str, int], pipelined: bool) -> Configs:
    """The entries, with no tile beyond its limit. Those that become equal count once."""
    configs = (
        Config(
            {name: tile_for(limits[name], tile) for name, tile in tiles.items()},
            num_warps=warps,
            num_stages=stages if pipelined else 1,
            maxnreg=_MOST_REGISTERS,
        )
        for tiles, warps, stages in entries
    )
    return tuple(dict.fromkeys(configs))


@cache
def for_scan(name: str, width: int, value_width: int, narrow: bool) -> Configs:
    """`narrow` says that the operands of products take 16 bits."""
    limits = {"E": width, "D": value_width}
    if not narrow:
        limits = {tile: min(limit, _FLOAT32_TILE) for tile, limit in limits.items()}
    return _fitted(_SCAN[name], limits, narrow and width <= _WIDEST_PIPELINED)


@cache
def for_softmax(name: str, width: int, narrow: bool) -> Configs:
    """`width` is the larger of the keys' and the values', which a tile holds whole."""
    slim = width <= _WIDEST_PIPELINED
    most = (128 if slim else 32) if narrow else (_FLOAT32_TILE if slim else 16)
    return _fitted(_SOFTMAX[name], {"QUERIES": most, "KEYS": most}, narrow and slim)
