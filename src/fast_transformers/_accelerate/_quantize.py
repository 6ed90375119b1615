"""Eight bits in one line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from .._layers.quantizing import Report, named_modules, quantize_layers
from .._support import memory, resident
from .._support.options import check_is_module, flag
from . import _adapters, _saves  # noqa: F401 (importing them has other libraries know int8)
from ._choice import route_model
from ._handle import Acceleration
from .int8_attention import mark_attention
from .routes.route import Route, stacked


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
        state = f"quantised: {before:,.1f} MiB became {after:,.1f}, {before - after:,.1f} MiB saved"
        if kept := sum(x.nbytes for x in self._report.floats.values()):
            state += f" once the {kept / 2**20:,.1f} MiB of floats that are held elsewhere are gone"
        return state

    def _sections(self) -> dict[str, list[str]]:
        done = [f"{count} × {name}" for name, count in self._report.done.items()]
        left = [f"{count} × {name}: {why}" for (name, why), count in self._report.left.items()]
        return {"Quantised to int8": done, "Left in floats": left} | super()._sections()

    def remove(self) -> NoReturn:
        raise RuntimeError(
            "Quantising cannot be undone: the float weights are gone. Load them again."
        )

    __enter__ = close = remove


def quantize(
    model: nn.Module,
    skip_padding: bool = False,
    exclude: Iterable[str] = (),
    attention: bool = False,
) -> Quantization:
    """Store a model's Linears and large Embeddings in int8, in place, and `accelerate` the rest.

    It needs no calibration, and frees the float weights. Tied weights stay tied. Gradients pass
    through the int8 layers, so adapters and float layers train, but an int8 weight has none.

    Args:
        model: Any module on the CPU or the meta device, ours included.
        skip_padding: As for `accelerate`.
        exclude: Modules that stay in floats, with all that is in them. These are names from
            `model.named_modules()`, and may have wildcards: "lm_head", "*.layers.0.*".
        attention: In inference, softmax attention multiplies in int8 too, and caches hold bytes.

    Returns:
        A handle. Printing it shows what was quantised, the memory saved, and what was left and why.
    """
    check_is_module(model)
    skip_padding, patterns = flag("skip_padding", skip_padding), _patterns(exclude)
    attention = flag("attention", attention)
    with _without_routes(model):
        report = quantize_layers(model, patterns)
        if attention:
            mark_attention(model, named_modules(model, patterns))
    for module in model.modules():
        if vars(module).get("save_pretrained") is _refuse_to_save:
            del vars(module)["save_pretrained"]
    if report.mapped:
        resident.own_memory(model)
    memory.release()
    resident.give_back(report.mapped)
    handle = Quantization(type(model).__name__, report)
    route_model(model, handle, skip_padding)
    return handle


def _patterns(exclude: Any) -> list[str]:
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    names = [exclude] if is_one else list(exclude)
    if not all(isinstance(x, str) for x in names):
        raise TypeError(f"exclude is {exclude!r:.60}, but must be names, such as ['lm_head'].")
    return names


@contextmanager
def _without_routes(model: nn.Module) -> Iterator[None]:
    """An earlier `accelerate` is no patch. Its route rests once the layer has another class."""
    routed = {x: vars(x)["forward"] for x in model.modules() if _is_only_routed(x)}
    for route in (route for module in model.modules() for route in stacked(module)):
        route.forget()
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
    """Pickles of format 3 have this as their model's `save_pretrained`."""
    raise RuntimeError(
        "An earlier release quantised this model, so nothing was written. Call quantize(model) "
        "once more, which changes no int8 weight, and it can be saved."
    )
