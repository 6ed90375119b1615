"""Gradients run through the real rows. These are the two places where users see whole ones."""

from typing import Any

import torch
from torch import Tensor, nn

from ._forms import Form, Rows, data_of
from ._tape import Slot, Tape


def _blank(shape: Any, dtype: torch.dtype) -> Tensor:
    """A tensor that stands in autograd's graph, and takes no memory."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device="cpu")


class Outlet:
    """The tensor that a user gets for some rows, should they be returned or kept.

    Later calls use `rows`. Once the outlet is open, their gradients pass through it, so that its
    hooks and `retain_grad` see them all. Until then it costs no arithmetic.
    """

    def __init__(self, rows: Rows) -> None:
        self._is_open = [False]  # The graph must not hold the outlet, and so its rows.
        self._whole = _Spread.apply(rows.data, rows)  # type: ignore[no-untyped-call]
        self.rows = rows.holding(_Fork.apply(rows.data, self._whole, rows, self._is_open))  # type: ignore[no-untyped-call]

    def open(self) -> Tensor:
        self._is_open[0] = True
        with torch.inference_mode(False), torch.no_grad():
            self._whole.data = self.rows.filled().contiguous()
        return self._whole  # type: ignore[no-any-return]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, rows: Rows) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tokens, ctx.axes = rows.tokens, rows.axes
        return _blank(rows.shape, data.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None if gradient is None else ctx.tokens.take(gradient, ctx.axes), None


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, whole: Tensor, rows: Rows, is_open: list[bool]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tokens, ctx.axes, ctx.is_open = rows.tokens, rows.axes, is_open
        return data.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None or not ctx.is_open[0]:
            return gradient, None, None, None
        return None, Rows(ctx.tokens, ctx.axes, gradient).filled(), None, None


class Sources:
    """The tensors from which a tape starts, as far as they want gradients.

    Somebody's autograd Function is tied to a lazy tensor before we hear of it. So that the gradient
    of padded positions can still arrive, each lazy tensor depends on `anchor`, which stands for all
    sources laid end to end. Autograd visits none of this unless such a Function ran.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._tensors: dict[int, Tensor] = {}
        self._anchor = _blank([0], torch.float32)

    def add(self, tensors: list[Tensor]) -> None:
        if new := {id(x): x for x in tensors if x.requires_grad and id(x) not in self._tensors}:
            self._tensors |= new
            self._anchor = _Anchor.apply(self._anchor, *new.values())  # type: ignore[no-untyped-call]

    def link(self, lazy: Tensor, slot: Slot, form: Form) -> None:
        """Gives a lazy tensor the history of its form."""
        anchor = None if isinstance(form, Tensor) else self._anchor
        _Link.apply(lazy, data_of(form), anchor, self, slot, form)  # type: ignore[no-untyped-call]

    def gradients(self, slot: Slot, gradient: Tensor, size: int) -> Tensor:
        """The first `size` entries of the anchor's gradient, by a replay as a checkpoint's is."""
        if self._tape.is_random or torch.is_grad_enabled():
            raise RuntimeError(
                "An autograd Function gave a gradient to padded positions, which dropout or a "
                "second derivative keeps us from following. Call the model again: from now on its "
                "padding is computed."
            )
        apart = {
            key: x if isinstance(x, nn.Parameter) else x.detach().requires_grad_()
            for key, x in self._tensors.items()
        }
        whole = self._tape.play([slot], lambda x: apart.get(id(x), x))[slot]
        found = torch.autograd.grad(whole, list(apart.values()), gradient, materialize_grads=True)
        return torch.cat([x.flatten() for x in found])[:size]


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shapes = [x.shape for x in tensors]
        is_double = any(x.dtype is torch.float64 for x in tensors)
        size = sum(x.numel() for x in tensors)
        return _blank([size], torch.float64 if is_double else torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(ctx.shapes)
        parts = gradient.split([shape.numel() for shape in ctx.shapes])
        return tuple(x.view(shape) for x, shape in zip(parts, ctx.shapes, strict=True))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: Tensor, data: Tensor, anchor: Tensor | None, *rest: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(lazy)
        ctx.size, ctx.rest = 0 if anchor is None else len(anchor), rest
        return lazy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        (sources, slot, form), of_anchor = ctx.rest, None
        if gradient is not None and not isinstance(form, Tensor):
            if (padded := gradient.where(unknown := form.unknown(), 0)).any():
                of_anchor = sources.gradients(slot, padded, ctx.size)
            is_rows = isinstance(form, Rows)
            gradient = (
                form.tokens.take(gradient, form.axes) if is_rows else gradient.where(~unknown, 0)
            )
        return None, gradient, of_anchor, None, None, None


class Adopt(torch.autograd.Function):
    """Gives a true tensor the history of its lazy one, which a Function has changed in place."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, lazy: Tensor) -> Tensor:
        ctx.mark_dirty(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.zeros_like(gradient), gradient
