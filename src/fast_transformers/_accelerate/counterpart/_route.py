"""The route that runs a model's counterpart in its place."""

import inspect
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs

from ..._families import Body, Part, Unimplemented, part_for
from ..._support.int8_mark import is_marked
from ..._support.names import by_name
from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.tensors import ordinary
from ...backends import native
from ..int8_attention import mark_body
from ..padding import is_padded, through_stack, without_laziness
from ..routes.route import ROUTED, Route
from ..routes.watch import under
from . import _inspection
from ._arguments import Lacking, check_attention, for_body
from ._trial import Trials
from .decoding import decode

_FREE_CHANGES, _BUILD_EVERY = 8, 32


@dataclass
class _Built:
    """The body for the model as it is now, or the reason for which there is none."""

    watch: _inspection.Watch
    body: Body | str
    weights: list[Tensor]


class Counterpart(Route):
    label = "our own layers in its place"
    skips_padding = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.names = list(inspect.signature(self.replaced).parameters)[1:]
        self._kind = type(self.module)
        self._lock = threading.Lock()
        self.forget()

    @cached_property
    def _part(self) -> Part | None:
        """Found late, since a module that is being unpickled is still empty."""
        return part_for(self.module)

    def forget(self) -> None:
        self._built: _Built | None = None
        self._trials, self._changes = Trials(), 0

    def absorbed(self) -> list[Any]:
        return list(self.module.modules())[1:]

    def run_watched(self, /, *args: Any, **kwargs: Any) -> Any:
        self.declines("a TorchFunctionMode follows the model")
        return self.stock(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            output = under(None, self._compute, (by_name(self.names, args) | kwargs,), {})
        except Lacking as reason:
            self.declines(str(reason))
        else:
            self.calls[ROUTED] += 1
            return output
        return self.stock(*args, **kwargs)

    def _compute(self, given: dict[str, Any]) -> Any:
        model, config = self.module, self.module.config
        if reason := _surroundings(model):
            raise Lacking(reason)
        if (part := self._part) is None or type(model) is not self._kind:
            raise Lacking("its class has changed")
        found = for_body(part, model, self.names, given)
        built = self._build(part, found["inputs"])
        if isinstance(body := built.body, str):
            raise Lacking(body)
        cache, wants_cache = given.get("cache"), given.get("use_cache")
        if wants_cache is None:
            wants_cache = part.causal and config.use_cache
        check_attention(part, config, found, has_cache=wants_cache or cache is not None)
        pooler = getattr(model, part.pooler or "", None)
        if part.pooler and pooler is None and not _wants_dict(config, given):
            raise Lacking("families differ in whether a tuple keeps a place for a missing pooler")
        if part.embed is not None:
            found["inputs"] = part.embed(model, found["inputs"])

        floats = (x for x in found.values() if x.is_floating_point())
        if any(x.dtype is not built.weights[0].dtype for x in floats):
            raise Lacking("its inputs are not of its dtype")

        pooled = None
        if wants_cache or cache is not None:
            if not (part.causal and wants_cache):
                raise Lacking("it is given a cache, or use_cache, that it does not fill")
            if is_padded(found["inputs"], found.get("real")):
                raise Lacking("it fills a cache while its padding is skipped")
            hidden, cache = _decoded(model, body, without_laziness(found), cache)
        elif body.pooler is not None and not is_padded(found["inputs"], found.get("real")):
            hidden, pooled = body(**without_laziness(found), pool=True)
        else:
            hidden = through_stack(body, found, built.weights, draws=model.training)

        results = {"last_hidden_state": hidden} | ({} if cache is None else {"cache": cache})
        if pooler is not None:
            results["pooler_output"] = pooler(hidden) if pooled is None else pooled
        output = getattr(modeling_outputs, part.output)(**results)
        return output if _wants_dict(config, given) else output.to_tuple()

    def _build(self, part: Part, inputs: Tensor) -> _Built:
        if (built := self._built) is not None and built.watch.holds():
            self._changes = 0
            return built
        # Building takes longer than a short call. So where each call finds a change, few build.
        self._changes += 1
        if self._changes > _FREE_CHANGES and self._changes % _BUILD_EVERY:
            raise Lacking("it changes from call to call")
        model, self._built = self.module, None
        watch = _inspection.Watch(model)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            body = _inspection.obstacle(model) or self._trials.failure(part, model, inputs)
            try:
                built = _Built(watch, body or part.borrow(model), list(model.parameters()))
            except Unimplemented as error:
                built = _Built(watch, str(error).rstrip("."), [])
            if isinstance(built.body, Body) and is_marked(model):
                mark_body(built.body, model, model.get_submodule(part.layers), part.causal)
        if isinstance(built.body, Body):
            built.body.is_sealed = True  # The watch stands for its guard.
        self._built = built
        return built


def _surroundings(model: Any) -> str | None:
    if in_checkpoint() or (
        model.training and torch.is_grad_enabled() and model.is_gradient_checkpointing
    ):
        return "a checkpoint runs it"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return native.unavailable() or (None if ordinary() else "a tracer or a transform follows it")


def _decoded(model: Any, body: Body, found: dict[str, Any], cache: Any) -> tuple[Tensor, Any]:
    names = "positions", "types", "memory", "memory_real"
    options = {name: found.get(name) for name in names}
    result = decode(model, body, found["inputs"], found.get("real"), **options, cache=cache)
    if isinstance(result, str):
        raise Lacking(result)
    return result


def _wants_dict(config: Any, given: dict[str, Any]) -> bool:
    return given.get("return_dict", config.return_dict) is not False
