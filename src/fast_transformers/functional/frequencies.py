"""The frequencies of rotary positions, and the ways to stretch them for longer texts."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from .._support.options import nearest_match, real
from .._support.torch_internals.tracing import constant_when_compiling

ORIGINAL = "original_max_position_embeddings"
#: For each `rope_type`, the keys that it needs, and those that it may have.
KEYS: dict[str, tuple[list[str], list[str]]] = {
    "default": ([], []),
    "linear": (["factor"], [ORIGINAL]),
    "llama3": (["factor", "low_freq_factor", "high_freq_factor", ORIGINAL], []),
    "yarn": (
        ["factor", ORIGINAL],
        ["attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"],
    ),
}


def checked_scaling(scaling: Any) -> dict[str, Any] | None:
    """A copy of `rotary_scaling`, in which `type` is spelt `rope_type`."""
    if scaling is None:
        return None
    if not isinstance(scaling, Mapping):
        raise ValueError(f"rotary_scaling is {scaling!r}, but must be a dict with a rope_type.")
    # To transformers a null is an absent key, and so is a beta of 0. A null `truncate` is false.
    given = {key: x for key, x in scaling.items() if x is not None}
    given = {key: x for key, x in given.items() if x != 0 or key not in ("beta_fast", "beta_slow")}
    kind = given.pop("rope_type", given.pop("type", None))
    if not isinstance(kind, str) or kind not in KEYS:
        raise ValueError(f"rotary_scaling has the rope_type {kind!r}. {nearest_match(kind, KEYS)}")
    if kind == "yarn" and "truncate" in scaling:
        given["truncate"] = bool(scaling["truncate"])
    needed, optional = KEYS[kind]
    if wrong := [key for key in needed if key not in given]:
        raise ValueError(f"rotary_scaling lacks {wrong[0]}, which {kind} needs.")
    for key, x in given.items():
        if key not in needed + optional:
            raise ValueError(f"rotary_scaling has {key}, which {kind} does not take.")
        if (
            key != "truncate"
            and not real(f"{key} of rotary_scaling", x) > 0
            and "mscale" not in key
        ):
            raise ValueError(f"{key} of rotary_scaling is {x}, but must be above 0.")
    if kind == "llama3" and given["high_freq_factor"] < given["low_freq_factor"]:
        raise ValueError("high_freq_factor of rotary_scaling is below its low_freq_factor.")
    return {"rope_type": kind, **given}


@constant_when_compiling
def frequencies(half: int, base: float, scaling: Any) -> tuple[tuple[float, ...], float]:
    """The turns per position of each pair of channels, and the factor on the turned pairs.

    `scaling` is None, or the items of a `rotary_scaling`.
    """
    return _frequencies(half, base, scaling)


@cache
def _frequencies(half: int, base: float, items: Any) -> tuple[tuple[float, ...], float]:
    turns = [base ** (-c / half) / math.tau for c in range(half)]
    scaling = checked_scaling(None if items is None else dict(items))
    if scaling is None or scaling["rope_type"] == "default":
        return tuple(turns), 1.0
    # How far each pair is slowed down: the slow ones fully, and the fast ones not at all.
    shares, gain = [1.0] * half, 1.0
    if scaling["rope_type"] == "llama3":  # Grattafiori et al. 2024
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        shares = [1 - _ramp(scaling[ORIGINAL] * x, low, high) for x in turns]
    elif scaling["rope_type"] == "yarn":  # Peng et al. 2023
        shares, gain = _yarn(half, base, scaling)
    slowed = (
        x * (1 - share + share / scaling["factor"]) for x, share in zip(turns, shares, strict=True)
    )
    return tuple(slowed), gain


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / (high - low or 0.001), 0), 1)


def _yarn(half: int, base: float, scaling: dict[str, Any]) -> tuple[list[float], float]:
    def pair_that_turns(times: float) -> float:
        return half * math.log(scaling[ORIGINAL] / (times * math.tau)) / math.log(base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1))

    low, high = (
        pair_that_turns(scaling.get("beta_fast", 32)),
        pair_that_turns(scaling.get("beta_slow", 1)),
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    shares = [_ramp(c, max(low, 0), min(high, 2 * half - 1)) for c in range(half)]
    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    default = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    return shares, scaling.get("attention_factor", default)
