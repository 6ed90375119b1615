"""Whether a loaded model is just what its class builds from its config, and runs nothing else."""

import inspect
import sys
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._layers.quantized import quantized_class
from ..._replay.steps import Guard
from ..._support.names import names_in
from ..._support.plain import is_shipped_function, is_torch_function, namespaces
from ..._support.snapshot import Snapshot, held_by
from ..._support.torch_internals.modules import (
    COMPILED_CALL,
    HOOK_TABLES,
    REPLICATE,
    has_global_hooks,
    live_hooks,
)
from ..._support.torch_internals.tensors import is_strided
from ..huggingface.blocks import function_in
from ..routes.route import is_patched, stacked

_DTYPES = torch.float32, torch.bfloat16  # In float16, some families clamp or keep float32 layers.
_CAPTURING = "transformers.utils.output_capturing"  # Its hooks rest unless outputs are asked for.
_INTERFACES: tuple[Any, ...] = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS
_FAMILIES = "transformers.models.", "transformers.activations"
_CALLED = "scaled_dot_product_attention", "softmax", "matmul"
_OPTIONS = bool, int, float, str, type(None)
_FREE = "training", "gradient_checkpointing", "name_or_path", "num_embeddings"


class Watch:
    """Tells in microseconds whether anything that `obstacle` and `difference` read has changed."""

    def __init__(self, model: Any) -> None:
        kinds = set(map(type, model.modules()))
        files = {kind.__module__ for kind in kinds}
        tables: list[Any] = [*namespaces(kinds), *(vars(sys.modules[name]) for name in files)]
        tables += [vars(model.config)]
        tables += [x for x in vars(model.config).values() if isinstance(x, (dict, list))]
        backward = [x for x in HOOK_TABLES if x.startswith("_backward")]
        tables += [vars(module)[name] for module in model.modules() for name in backward]
        self._modules, self._tables = Guard(model), Snapshot(tables)
        self._attention = model.config._attn_implementation
        self._functions = _registered(self._attention)
        self._buffers = [x for x in model.buffers() if is_strided(x)]
        self._values = [x.clone() for x in self._buffers]

    def holds(self) -> bool:
        return (
            self._modules.holds()
            and self._tables.holds()
            and _registered(self._attention) == self._functions
            and all(map(torch.equal, self._buffers, self._values))
        )


def _registered(attention: str | None) -> list[Any]:
    return [table.get(attention) for table in _INTERFACES]


def obstacle(model: Any) -> str | None:
    """What would not run, or could not, if our layers did the model's work."""
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager", None):
        return f"its attention is {attention!r}"
    if has_global_hooks():
        return "a hook watches every module"
    for name, module in model.named_modules():
        with torch.enable_grad():
            hooks = live_hooks(module) if name else []
        if any(getattr(x, "__module__", "") != _CAPTURING for x in hooks):
            return f"{name} has a hook"
        if is_patched(module) or any(x.compiles for x in stacked(module)):
            return f"{name or 'it'} has a forward of its own"
        for method in _own_methods(module):
            return f"{name or 'it'} has a {method} of its own"
        if name and getattr(module, COMPILED_CALL) is not None:
            return f"{name} is compiled"
        if module.training != model.training:
            return "only a part of it is in training mode"
    for kind in set(map(type, model.modules())):
        if not _runs_its_own_code(kind):
            return f"it holds a {kind.__name__} whose code is patched, or not that of transformers"
    registered = filter(None, _registered(attention))
    if not (all(map(is_shipped_function, registered)) and all(map(is_torch_function, _CALLED))):
        return "its attention or its mask is patched"
    weights = list(model.parameters())
    if not all(x.is_cpu and isinstance(x, nn.Parameter) for x in weights):
        return "its weights are not Parameters on the CPU"
    dtypes = {x.dtype for x in weights}
    return None if len(dtypes) == 1 and dtypes <= {*_DTYPES} else "it is not float32 or bfloat16"


def _runs_its_own_code(kind: Any) -> bool:
    """Its forward, the methods that its family wrote, and all that those reach in their files."""
    if kind.forward is nn.Module.forward:
        return True
    # The `kernels` package wraps some forwards, and changes nothing until it is asked to.
    is_wrapped = getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("kernels.")
    functions = [kind.forward.__wrapped__ if is_wrapped else kind.forward]
    for base in (x for x in kind.__mro__ if x.__module__.startswith(_FAMILIES)):
        names = (
            x for x in vars(base) if x not in ("forward", "kernel_condition") and x[:2] != "__"
        )
        functions += filter(inspect.isfunction, (getattr(base, name) for name in names))
    home: dict[str, Any] = getattr(inspect.unwrap(kind.forward), "__globals__", {})
    for function in functions:
        if getattr(inspect.unwrap(function), "__globals__", {}) is home:
            called = (function_in(home[name]) for name in names_in(function) & home.keys())
            functions += [x for x in called if inspect.isfunction(x) and x not in functions]
    return all(map(is_shipped_function, functions))


def _own_methods(module: nn.Module) -> list[str]:
    """Routes leave some of their own, for copies."""
    names = held_by(module).keys() - {"forward", REPLICATE, "__reduce_ex__", "save_pretrained"}
    return [name for name in names if inspect.isroutine(getattr(type(module), name, None))]


def blueprint(model: Any) -> Any:
    """What the model's class builds from its config: buffers on the CPU, and no weights."""
    with torch.device("meta"):
        built = type(model)(deepcopy(model.config))
    for module in built.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, x in buffers.items():
                setattr(module, name, torch.zeros_like(x, device="cpu"))
            built._init_weights(module)
    return built.eval()


def difference(model: nn.Module, built: nn.Module) -> str | None:
    """The first thing in the model that is not as in its blueprint. A pooler may be missing."""
    for name, module in model.named_modules(remove_duplicate=False):
        try:
            expected = built.get_submodule(name)
        except AttributeError:
            return f"its config has no {name}"
        if type(module) not in (type(expected), quantized_class(expected)):
            return f"{name} is a {type(module).__name__}"
        missing = dict(expected.named_children()).keys() - module._modules.keys() - {"pooler"}
        options = [
            key
            for key, x in (held_by(expected) | dict(expected.named_buffers(recurse=False))).items()
            if key not in _FREE and not key.startswith("_") and _differ(x, getattr(module, key, x))
        ]
        if _weights(module) != _weights(expected):
            options.append("weight")
        if changed := next(iter([*missing, *options]), None):
            return f"{name}{'.' * bool(name)}{changed} is not as its config says"
    return None


def _weights(module: nn.Module) -> set[str]:
    return {name for name, x in module._parameters.items() if x is not None}


def _differ(expected: Any, found: Any) -> bool:
    if isinstance(expected, Tensor):
        is_alike = isinstance(found, Tensor) and found.shape == expected.shape
        return not (is_alike and torch.allclose(found.double(), expected.double(), 1e-6, 0))
    if callable(expected):
        return bool(_code(found) != _code(expected))
    return isinstance(expected, _OPTIONS) and (isinstance(found, Tensor) or found != expected)


def _code(function: Any) -> Any:
    """What is the same for the functions of two models that were built alike."""
    if isinstance(function, partial):
        return _code(function.func), function.args, function.keywords
    return getattr(function, "__code__", function)


def filled(built: Any, model: nn.Module) -> Any:
    """A copy of the blueprint around the model's own weights. It has no route and no hook."""
    copy = deepcopy(built)
    for name, module in copy.named_modules(remove_duplicate=False):
        try:
            live = model.get_submodule(name)
        except AttributeError:
            continue
        module._parameters.update(live._parameters)
        module._buffers.update(live._buffers)
        module.__class__ = type(live)
    if getattr(model, "pooler", copy) is None:
        copy.pooler = None
    return copy
