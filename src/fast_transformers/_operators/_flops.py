"""What FlopCounterMode counts for each operator: two for a multiplication and its addition.

As for torch's own attention, causal and dense masks are not subtracted. A window is.
"""

import sys
from functools import partial
from typing import Any

from torch.compiler import is_compiling

from .._support.torch_internals.modes import dispatch_modes
from ..backends import calls


def _softmax(call: calls.Softmax, backward: bool) -> int:
    batch, length, heads, width = call.q.shape
    _, keys, _, value_width = call.v.shape
    if call.indices is not None:
        keys = call.indices.shape[3] * (
            call.groups.shape[3:].numel() if call.groups is not None else 1
        )
    elif call.first is not None and call.last is not None:
        keys = min(keys, max(call.last - call.first + 1, 0))
    per_pair = 3 * width + 2 * value_width if backward else width + value_width
    return 2 * batch * length * heads * keys * per_pair


def _scan(call: calls.Scan, backward: bool) -> int:
    """Each query reads the state, and each key writes it; in the delta rule, reads it too."""
    per_channel = call.q.numel() + call.k.numel() * (1 if call.beta is None else 2)
    return 2 * per_channel * call.v.shape[3] * (2 if backward else 1)


def _adapted(call: calls.Int8Adapted, backward: bool) -> int:
    (outputs, rank), inputs = call.up.shape, call.x.shape[-1]
    thin = rank * (inputs + outputs) * (2 if backward else 1)
    return 2 * call.x.shape[:-1].numel() * (inputs * outputs + thin)


_FORMULAS: dict[type, Any] = {
    calls.Softmax: _softmax,
    calls.Scan: _scan,
    calls.TopKeys: lambda call, _: 2 * call.q.numel() * call.k.shape[1],
    calls.TopBlocks: lambda call, _: 2 * call.q.numel() * call.members.shape[1] * call.centres,
    calls.Int8Linear: lambda call, _: 2 * call.x.numel() * call.outputs,
    calls.Int8Adapted: _adapted,
    calls.HashBits: lambda call, _: 2 * call.x.numel() * call.planes.shape[0],
}


def _count(call_type: Any, backward: bool, *arguments: Any, out_val: object) -> int:
    call = call_type(*arguments[: len(call_type._fields)])
    if call_type is calls.Linear:  # A product for each factor that needs its gradient.
        return 2 * call.x.numel() * len(call.weight) * (sum(arguments[-2][:2]) if backward else 1)  # type: ignore[no-any-return]
    return int(_FORMULAS[call_type](call, backward)) if call_type in _FORMULAS else 0


def teach_counters(operator: Any, call_type: type, backward: bool = False) -> None:
    """Gives an operator's formula to the counters that are running, and to all later ones.

    It cannot be registered at import, because importing the counter imports Triton.
    """
    if is_compiling():
        return
    if module := sys.modules.get("torch.utils.flop_counter"):
        counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
        for owner in module, *(x for x in counters if isinstance(x, module.FlopCounterMode)):
            formula = partial(_count, call_type, backward)
            owner.flop_registry.setdefault(operator.overloadpacket, formula)
