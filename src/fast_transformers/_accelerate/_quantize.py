"""Eight bits in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from .._layers.quantizing import Report, quantize_layers
from .._routes.route import Route, stacked
from .._support import memory
from .._support.options import check_is_module, flag
from ._choice import is_ours, route_model
from ._handle import Acceleration


class Quantization(Acceleration):
    """What `quantize` returns. It prints as a report."""

    def __init__(self, model_name: str, report: Report) -> None:
        super().__init__(model_name)
        self._report = report

    @property
    def bytes_saved(self) -> int:
        return self._report.bytes_before - self._report.bytes_after

    def _state(self) -> str:
        before, after = (x / 2**20 for x in (self._report.bytes_before, self._report.bytes_after))
        return f"quantised: {before:,.1f} MiB became {after:,.1f}, {before - after:,.1f} MiB saved"

    def _sections(self) -> dict[str, list[str]]:
        done = [f"{count} × {name}" for name, count in self._report.done.items()]
        left = [f"{count} × {name}: {why}" for (name, why), count in self._report.left.items()]
        return {"Quantised to int8": done, "Left in floats": left} | super()._sections()

    def remove(self) -> NoReturn:
        raise RuntimeError(
            "Quantising cannot be undone: the float weights are gone. Load them again."
        )

    __enter__ = close = remove


def quantize(model: nn.Module, skip_padding: bool = False) -> Quantization:
    """Store a model's Linears and large Embeddings in int8, in place, and `accelerate` the rest.

    It is for inference, needs no calibration, and frees the float weights. Tied weights stay tied.
    A backward pass or a change to a quantised weight raises an error.

    Args:
        model: Any module on the CPU, ours included.
        skip_padding: As for `accelerate`.

    Returns:
        A handle. Printing it shows what was quantised, the memory saved, and what was left and why.
    """
    check_is_module(model)
    skip_padding = flag("skip_padding", skip_padding)
    with _without_routes(model):
        handle = Quantization(type(model).__name__, quantize_layers(model))
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and handle.bytes_saved and not is_ours(module):
            vars(module)["save_pretrained"] = _refuse_to_save
    memory.release()
    route_model(model, handle, skip_padding)
    return handle


@contextmanager
def _without_routes(model: nn.Module) -> Iterator[None]:
    """An earlier `accelerate` is no patch. Its route rests once the layer has another class."""
    routed = {x: vars(x)["forward"] for x in model.modules() if _is_only_routed(x)}
    for module in routed:
        del vars(module)["forward"]
    try:
        yield
    finally:
        for module, route in routed.items():
            vars(module)["forward"] = route


def _is_only_routed(module: nn.Module) -> bool:
    routes: list[Route] = list(stacked(module))
    return bool(routes) and routes[-1].previous is None


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "transformers could not load a quantised model, so nothing was written. Save the float "
        "model, or this one's state_dict, which another quantised one loads."
    )
