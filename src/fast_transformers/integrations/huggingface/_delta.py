"""Our delta kernels under the gated DeltaNet layers of transformers.

Those layers call two globals of their source file, which all models of a family share. We put a
dispatcher in their place, and hooks tell it whether the running layer has asked for our kernels.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ...functional import delta_attention
from ...functional._weights import repeat_heads

_KERNELS = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_running = threading.local()
_users: Counter[ModuleType] = Counter()


class DeltaHandle(ExitStack):
    """Undoes `use_native_delta` on `remove()`, or at the end of a `with` block."""

    def remove(self) -> None:
        self.close()


def use_native_delta(model: nn.Module) -> DeltaHandle:
    """Run the gated delta rule of a Qwen3-Next, Qwen3.5 or related model on our CPU kernels.

    Other models, and this one on other devices, keep the kernels they had.

    Returns:
        A handle whose `remove()` undoes this. It is also a context manager.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a loaded model.")
    layers = [(layer, source) for layer in model.modules() if (source := _kernel_source(layer))]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no gated DeltaNet layer, as Qwen3-Next and Qwen3.5 do. "
            "For softmax attention, call use_attention."
        )
    handle = DeltaHandle()
    for layer, source in layers:
        _install(source)
        handle.callback(_uninstall, source)
        handle.enter_context(layer.register_forward_pre_hook(partial(_mark, True)))
        handle.enter_context(layer.register_forward_hook(partial(_mark, False), always_call=True))
    return handle


def _kernel_source(layer: nn.Module) -> ModuleType | None:
    """The Python module whose kernels this layer calls, if it is a gated DeltaNet."""
    for kind in type(layer).__mro__:
        source = sys.modules.get(kind.__module__)
        if "DeltaNet" in kind.__name__ and all(hasattr(source, name) for name in _KERNELS):
            return source
    return None


def _mark(native: bool, *_: object) -> None:
    _running.native = native


def _install(source: ModuleType) -> None:
    _users[source] += 1
    if _users[source] == 1:
        for name in _KERNELS:
            setattr(source, name, _dispatcher(getattr(source, name)))


def _uninstall(source: ModuleType) -> None:
    _users[source] -= 1
    if _users[source] == 0:
        for name in _KERNELS:
            setattr(source, name, getattr(source, name).__wrapped__)


def _dispatcher(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def dispatch(query: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Packed sequences stay with transformers, which refuses them on a CPU: we could keep them
        # apart, but the convolution before us has already mixed them.
        packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
        ours = getattr(_running, "native", False) and query.is_cpu and not packed
        return (_gated_delta_rule if ours else original)(query, *args, **kwargs)

    return dispatch


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    # Here it is the values that may have more heads, each with a state of its own.
    query, key = repeat_heads(query, value.shape[2]), repeat_heads(key, value.shape[2])
    output, state = delta_attention(
        query,
        key.to(query.dtype),
        value.to(query.dtype),
        beta,
        log_decay=g,
        normalize_qk=use_qk_l2norm_in_kernel,
        state=initial_state,
        return_state=True,
    )
    return output.to(query.dtype), state if output_final_state else None
