"""Before a counterpart runs, it must match its model. A change upstream then costs only speed."""

import inspect
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._families import Part, Unimplemented
from ..._layers.quantized_weight import Int8Weight
from . import _inspection
from ._arguments import Lacking

# Of the result's norm. With rounded weights or states, two right ways drift further apart.
_TOLERANCE, _ROUGH_TOLERANCE = 1e-3, 0.15


class Trials:
    """Remembers the blueprint and the verdict of the last config, since both take a while."""

    def __init__(self) -> None:
        self._config: str | None = None
        self._blueprint: Any = None
        self._has_matched = False

    def failure(self, part: Part, model: Any, inputs: Tensor) -> str | None:
        """`inputs` are those of a call. A sound or an image lends its shape."""
        try:
            part.plan(model.config)
            if (config := repr(model.config.to_dict())) != self._config:
                self._blueprint = _inspection.blueprint(model)
                self._config, self._has_matched = config, False
            if reason := _inspection.difference(model, self._blueprint):
                return reason
            if not self._has_matched:
                twin = _inspection.filled(self._blueprint, model)
                self._has_matched = _matches(part, twin, inputs)
        except Unimplemented as error:
            return str(error).rstrip(".")
        except Exception as error:  # Whatever a changed release of transformers may raise.
            if part.embed is not None:  # The fault may be this call's shape.
                raise Lacking(f"its trial raised {error!r:.80}") from error
            return f"its trial raised {error!r:.80}"
        return None if self._has_matched else "our layers do not match it on a small input"


def _matches(part: Part, model: Any, inputs: Any) -> bool:
    ours: dict[str, Any] = {}
    if part.embed is None:
        length = min(getattr(model.config, "max_position_embeddings", 12) // 2, 6)
        ids = torch.arange(2 * length, device="cpu").view(2, -1) * 7 % 23
        ids %= model.get_input_embeddings().weight.shape[0]
        real = torch.ones_like(ids, dtype=torch.bool)
        real[1, -1] = False
        theirs = {"input_ids": ids, "attention_mask": real}
        ours |= {"inputs": ids, "real": real}
    else:
        sample = _waves(model, 1, *inputs.shape[1:])
        theirs = {next(iter(inspect.signature(model.forward).parameters)): sample}
        ours["inputs"] = part.embed(model, sample)
    if part.cross:
        memory = _waves(model, 2, 3, model.config.hidden_size)
        theirs["encoder_hidden_states"] = ours["memory"] = memory
    expected, body = model(**theirs, return_dict=True), part.borrow(model)
    found = [body(**ours)] if body.pooler is None else body(**ours, pool=True)
    is_exact = model.dtype is torch.float32 and not any(
        isinstance(x, Int8Weight) for x in model.parameters()
    )
    tolerance = _TOLERANCE if is_exact else _ROUGH_TOLERANCE
    pairs = zip(found, expected.values(), strict=False)
    return all((x.float() - y.float()).norm() <= tolerance * y.float().norm() for x, y in pairs)


def _waves(model: Any, *shape: int) -> Tensor:
    """Varied numbers that take nothing from the random state."""
    return torch.arange(prod(shape), device="cpu").square().sin().view(shape).to(model.dtype)
