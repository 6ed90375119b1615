"""Registers each call of `backends.calls` with torch, so that autograd and compilers know it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .. import backends
from .._support.torch_internals.backward import materialised
from .._support.torch_internals.tensors import ChangeWatch, ordinary, recorded
from .._support.torch_internals.tracing import is_eager, is_profiling, needs_plain_torch
from ..backends import portable
from . import _flops
from .batched import one_gradient_at_a_time

_library = torch.library.Library("fast_transformers", "DEF")

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fast_transformers::{name}", fake, lib=_library)
    return getattr(torch.ops.fast_transformers, name).default


class _Eager(torch.autograd.Function):
    """An operator's autograd rule without the dispatcher, which takes longer than a short call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *fields, request, operator = arguments
        results = operator._run(operator.call_type(*fields), request)
        operator._save(ctx, arguments[:-1], results)
        ctx.operator = operator
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return ctx.operator.backward(ctx, *gradients)


class Operator:
    """The torch operator `name(*call, backend)`, and `name_backward` if it is differentiable.

    The first `inputs` fields of the call and the first `outputs` results carry gradients. A call
    built `around` another operator has its own `forward` and `backward`, on that back end.
    """

    def __init__(
        self, name: str, call_type: Any, *, inputs: int = 0, outputs: int = 0, around: str = ""
    ) -> None:
        self._around = around
        self.name, self.call_type, self.inputs, self.outputs = name, call_type, inputs, outputs
        hints = get_type_hints(call_type)
        fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in hints.items())
        self.tensors = sum(kind in (Tensor, Tensor | None) for kind in hints.values())
        self.forward_op = _define(
            f"{name}({fields}, str backend) -> Tensor[]",
            lambda *arguments: self._run(call_type(*arguments[:-1]), arguments[-1]),
            lambda *arguments: list(call_type(*arguments[:-1]).empty_results()),
        )
        if not inputs:
            return
        self.backward_op = _define(
            f"{name}_backward({fields}, Tensor[] results, Tensor?[] gradients, bool[] needed, "
            "str backend) -> Tensor[]",
            self._run_backward,
            lambda *arguments: [
                x.new_empty(x.shape) for x in portable.flagged(arguments, arguments[-2])
            ],
        )
        self.backward = one_gradient_at_a_time(self._backward)
        torch.library.register_autograd(
            self.forward_op,
            lambda ctx, gradients: self.backward(ctx, *gradients),
            setup_context=self._save,
            lib=_library,
        )

    def __call__(self, call: Any) -> Sequence[Tensor]:
        request = backends.requested()
        results: Sequence[Tensor]
        tensors = call[: self.tensors]
        if ordinary(*tensors) and not is_profiling():
            if self.inputs and recorded(*tensors):
                results = _Eager.apply(*call, request, self)  # type: ignore[no-untyped-call]
            else:
                results = self._run(call, request)
        elif needs_plain_torch():
            if request not in (backends.AUTOMATIC, "portable"):
                raise RuntimeError(
                    f"The {request} back end cannot run under ONNX export, torch.func or "
                    "forward-mode AD. The portable one can."
                )
            results = self._function("portable", call)(call)
        else:
            _flops.teach_counters(self.forward_op, self.call_type)
            results = self.forward_op(*call, request)
        return results

    def _run(self, call: Any, request: str) -> list[Tensor]:
        if hasattr(call, "validate"):
            call.validate()
        return list(self._function(request, call)(call))

    def _function(self, request: str, call: Any, backward: bool = False) -> Any:
        backend = backends.choose(request, self._around or self.name, call)
        if self._around:
            return partial(
                self.call_type.backward if backward else self.call_type.forward, backend=backend
            )
        return getattr(backend, f"{self.name}_backward" if backward else self.name)

    @torch.no_grad()  # An operator differentiates once, whatever mode it is called in.
    def _run_backward(self, *arguments: Any) -> list[Tensor]:
        *fields, results, gradients, needed, request = arguments
        call = self.call_type(*fields)
        kernel = self._function(request, call, backward=True)
        gradients = list(map(materialised, gradients))
        return list(kernel(call, results, gradients, needed))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, kept, ctx.watches = list(inputs[: self.tensors]), output, []
        ctx.kinds = [None if x is None else (x.shape, x.dtype) for x in tensors]
        if hasattr(self.call_type, "unread"):
            unread = self.call_type(*inputs[:-1]).unread(ctx.needs_input_grad)
            kept = output[self.outputs :]
            tensors[: len(unread)] = [
                None if u else x for x, u in zip(tensors, unread, strict=False)
            ]
        if is_eager() and type(output[0]) is Tensor:
            # The caller may change an output in place. That is rare, so instead of copying it
            # for the backward pass we notice, and compute it again.
            ctx.watches = [ChangeWatch(x) for x in kept[: self.outputs] if x.numel()]
            kept = [x.data for x in kept]
            # Autograd keeps nothing that was made in inference mode, such as a cached mask.
            tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
        ctx.save_for_backward(*tensors, *kept)
        ctx.options = inputs[self.tensors :]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[self.outputs :])

    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, options = ctx.saved_tensors, ctx.options[:-1]
        gradients = list(cotangents[: self.outputs])
        given = next((x for x in gradients if x is not None), None)
        if given is None:
            return (None,) * len(ctx.needs_input_grad)
        call = self.call_type(*map(partial(_restored, given), saved, ctx.kinds), *options)
        needed = list(ctx.needs_input_grad[: self.inputs])
        # The gradient of an addend is that of the sum, which an operator could only copy.
        addends = [name == "addend" for name in call._fields[: self.inputs]]
        asked = [x and not is_addend for x, is_addend in zip(needed, addends, strict=True)]
        found = iter(self._pull_back(ctx, call, saved, gradients, asked) if any(asked) else ())
        pairs = zip(needed, addends, strict=True)
        wanted = [(given if is_addend else next(found)) if x else None for x, is_addend in pairs]
        return *wanted, *[None] * (len(ctx.needs_input_grad) - self.inputs)

    def _pull_back(
        self, ctx: Any, call: Any, saved: Any, gradients: list[Tensor | None], needed: list[bool]
    ) -> list[Tensor]:
        if torch.is_grad_enabled():  # create_graph=True: the kernels differentiate only once.
            return portable.differentiate(self._function("portable", call), call, gradients, needed)
        results, request = list(saved[self.tensors :]), ctx.options[-1]
        if any(watch.changed() for watch in ctx.watches):
            results = self._run(call, request)
        backward = self._run_backward
        if not ordinary(*saved, *gradients) or is_profiling():
            _flops.teach_counters(self.backward_op, self.call_type, backward=True)
            backward = self.backward_op
        return backward(*call, results, gradients, needed, request)


def _restored(gradient: Tensor, saved: Tensor | None, kind: Any) -> Tensor | None:
    """A saved input, or zeros without memory for one that was not kept."""
    if kind is None:
        return None
    shape, dtype = kind
    if saved is None:
        zero = torch.zeros((), dtype=dtype, device=gradient.device)
        return zero.requires_grad_(torch.is_grad_enabled()).expand(shape)
    # Autograd does not notice an assignment to `.data`, which could send a kernel astray.
    if saved.shape != shape:
        raise RuntimeError(
            f"A tensor was {tuple(shape)} in the forward pass, but is {tuple(saved.shape)} now."
        )
    return saved
