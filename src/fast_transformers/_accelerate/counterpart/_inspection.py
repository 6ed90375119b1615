"""Whether a loaded model is just what its class builds from its config, and runs nothing else."""

import inspect
import sys
from copy import deepcopy
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._layers.quantized import quantized_class
from ..._replay.steps import Guard
from ..._support.names import names_in
from ..._support.plain import is_shipped_function
from ..._support.snapshot import Snapshot, held_by
from ..._support.torch_internals.modules import (
    COMPILED_CALL,
    HOOK_TABLES,
    has_global_hooks,
    live_hooks,
)
from ..._support.torch_internals.tensors import version
from ..huggingface.blocks import function_in
from ..routes.route import is_patched, stacked

_DTYPES = torch.float32, torch.bfloat16  # In float16, some families clamp or keep float32 layers.
_CAPTURING = "transformers.utils.output_capturing"  # Its hooks rest unless outputs are asked for.
_OPTIONS = bool, int, float, str, type(None)
_FREE = "training", "gradient_checkpointing", "name_or_path", "num_embeddings"


class Watch:
    """Tells in microseconds whether anything that `obstacle` and `difference` read has changed."""

    def __init__(self, model: Any) -> None:
        self._classes: list[Any] = list(set(map(type, model.modules())))
        self._buffers = list(model.buffers())
        files = {kind.__module__ for kind in self._classes}
        tables: list[Any] = [vars(sys.modules[name]) for name in files]
        tables += [vars(model.config)]
        tables += [x for x in vars(model.config).values() if isinstance(x, (dict, list))]
        backward = [x for x in HOOK_TABLES if x.startswith("_backward")]
        tables += [vars(module)[name] for module in model.modules() for name in backward]
        self._modules, self._tables, self._seen = Guard(model), Snapshot(tables), self._read()

    def holds(self) -> bool:
        return self._modules.holds() and self._tables.holds() and self._read() == self._seen

    def _read(self) -> list[object]:
        code = [ALL_ATTENTION_FUNCTIONS["sdpa"], *(kind.forward for kind in self._classes)]
        return [*code, *map(version, self._buffers)]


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
        if name and getattr(module, COMPILED_CALL) is not None:
            return f"{name} is compiled"
        if module.training != model.training:
            return "only a part of it is in training mode"
    for kind in set(map(type, model.modules())):
        if not _runs_its_own_code(kind):
            return f"it holds a {kind.__name__} whose code is patched, or not that of transformers"
    if not is_shipped_function(ALL_ATTENTION_FUNCTIONS["sdpa"]):
        return "transformers' attention is patched"
    weights = list(model.parameters())
    if not all(x.is_cpu for x in weights):
        return "it is not on the CPU"
    dtypes = {x.dtype for x in weights}
    return None if len(dtypes) == 1 and dtypes <= {*_DTYPES} else "it is not float32 or bfloat16"


def _runs_its_own_code(kind: Any) -> bool:
    if kind.forward is nn.Module.forward:
        return True
    # The `kernels` package wraps some forwards, and changes nothing until it is asked to.
    is_wrapped = getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("kernels.")
    functions = [kind.forward.__wrapped__ if is_wrapped else kind.forward]
    home: Any = getattr(inspect.unwrap(kind.forward), "__globals__", {})
    for function in functions:  # All that it reaches within its own file.
        if getattr(inspect.unwrap(function), "__globals__", None) is home:
            called = (function_in(home[name]) for name in names_in(function) & home.keys())
            functions += [x for x in called if isinstance(x, FunctionType) and x not in functions]
    return all(map(is_shipped_function, functions))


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
    is_option = isinstance(expected, _OPTIONS) or inspect.isbuiltin(expected)
    return is_option and (isinstance(found, Tensor) or found != expected)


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
