"""The attention layers of transformers, computing what they did on our kernel."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._support.copies import own_copy
from ..._support.names import names_in
from ..._support.private_names import private
from ..._support.torch_internals.modules import has_global_hooks, has_hooks
from ..._support.torch_internals.tensors import recorded
from ..padding import attend
from ..routes.first_pass import FirstPass
from ..routes.limits import attention_obstacle, int8_option
from ..routes.watch import Unwatched, under
from .table import INTERFACE, rebound

_collector = private(
    "transformers.utils.output_capturing:_active_collector",
    SimpleNamespace(get=lambda: ["attentions"]),
    lambda collector: isinstance(collector.get() or {}, dict),
)
_EAGER_ARGUMENTS = {
    *("module", "query", "key", "value", "attention_mask", "scaling", "dropout", "kwargs"),
    *("softcap", "position_bias"),
}


def wants_weights(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """Whether the call, the config or the model's collector asks a layer for its weights."""
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if arguments.get("output_attentions") or (
        by_default and arguments.get("output_attentions") is None
    ):
        return True
    # Not every model passes the flag down. All collect the weights with hooks.
    collected = _collector.get() if has_hooks(module) else None
    return any(name.endswith("attentions") for name in collected or ())


class Attention(Unwatched):
    """The module's own forward, which asks us for its attention function."""

    label = "attention"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.forward = rebound(self, self.replaced, **{INTERFACE: _Interface(self)})
        self.hooked: FirstPass[bool] = FirstPass()
        self.names = list(inspect.signature(self.replaced).parameters)[1:]

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        if wants_weights(self.module, dict(zip(self.names, args, strict=False)) | kwargs):
            self.declines("it is asked for its weights")
            return self.stock(*args, **kwargs)
        return self.forward(self.module, *args, **kwargs)

    def sdpa(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        call: Any = module, query, key, value, *args
        # The mode would find this too, but a short call should not pay for a mode.
        if reason := attention_obstacle(query, key, value, kwargs.get("dropout", 0.0)):
            self.declines(reason)
            return sdpa_attention_forward(*call, **kwargs)
        return under(self, sdpa_attention_forward, call, kwargs)

    def eager(self, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The only attention of models with a soft cap or sinks."""
        call = _signature(theirs).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        is_hooked = self.hooked.same(has_hooks(self.module) or has_global_hooks())
        if self.declines("a hook may read its weights" if is_hooked else _eager_obstacle(given)):
            return theirs(*args, **kwargs)
        module, mask, bias = given["module"], given["attention_mask"], given.get("position_bias")
        q, k, v = (given[name].transpose(1, 2) for name in ("query", "key", "value"))
        if (mask is None or bias is None) and recorded(q, k, v, mask, bias):
            mask, bias = own_copy(mask), own_copy(bias)  # Their addition keeps neither.
        sinks = module.sinks if "sinks" in names_in(theirs) else None
        y = self.counted(
            attend,
            q,
            k,
            v,
            mask=mask if bias is None else bias if mask is None else bias + mask,
            scale=given.get("scaling"),
            dropout=given.get("dropout", 0.0) if module.training else 0.0,
            softcap=given.get("softcap"),
            sinks=sinks,
            **int8_option(self.module, q.shape[1], k.shape[1], q, k, v, mask, bias, sinks),
        )
        return y, None


class _Interface:
    """transformers' table of attention functions, as one module sees it."""

    def __init__(self, route: Attention) -> None:
        self.route = route

    def get_interface(self, implementation: str, default: Callable[..., Any]) -> Any:
        function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, default)
        if function is sdpa_attention_forward:
            return self.route.sdpa
        if function is default and _is_known_eager(default):
            return partial(self.route.eager, default)
        self.route.declines(f"its attention is {implementation!r}, in a form that we do not know")
        return function

    def __getitem__(self, implementation: str) -> Any:
        return ALL_ATTENTION_FUNCTIONS[implementation]

    def __getattr__(self, name: str) -> Any:
        return getattr(ALL_ATTENTION_FUNCTIONS, name)


_signature = cache(inspect.signature)


@cache
def _is_known_eager(function: Any) -> bool:
    """Each family has its own copy of a few forms, which their arguments tell apart."""
    # By its globals, since functools.wraps gives a patch the names of the original.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return (
        home.startswith("transformers.models.")
        and function.__name__ == "eager_attention_forward"
        and _signature(function).parameters.keys() <= _EAGER_ARGUMENTS
    )


def _eager_obstacle(given: dict[str, Any]) -> str | None:
    module, query, key, value = (given[name] for name in ("module", "query", "key", "value"))
    added = [
        x for name in ("attention_mask", "position_bias") if (x := given.get(name)) is not None
    ]
    dropout = given.get("dropout", 0.0) if module.training else 0.0
    if reason := attention_obstacle(query, key, value, dropout, *added):
        return reason
    if not all(x.dim() == 4 and x.dtype == query.dtype for x in (query, key, value)):
        return "its tensors have an unusual shape or dtype"
    if not all(
        x.dim() == 4 and x.is_floating_point() and x.shape[3] == key.shape[2] for x in added
    ):
        return "its mask has an unusual shape or dtype"
    return None
