"""Views of the real rows. Each is taken of a tensor without memory, whose strides tell where the
tokens went."""

from typing import Any

import torch
from torch import Tensor

from ._forms import Axes, Rows, Tokens, among, leaves

_FAR = 1 << 32  # A stride that tells the tokens' axes from any other.


def _outline(tokens: Tokens, axes: Axes, data: Tensor) -> Tensor:
    """The whole tensor for real rows (T, ...) that are laid out as `data` is."""
    shape = among(data.shape[1:], tokens.sizes(axes), axes)
    strides = among(data.stride()[1:], (tokens.real.shape[1] * _FAR, _FAR)[-len(axes) :], axes)
    return torch.empty_strided(shape, strides, dtype=data.dtype, device="meta")


def _token_axes(tokens: Tokens, view: Tensor) -> Axes | None:
    (batch, length), layout = tokens.real.shape, list(zip(view.shape, view.stride(), strict=True))
    wanted = [(batch, length * _FAR), (length, _FAR)]
    wanted = [(batch * length, _FAR)] if (batch * length, _FAR) in layout else wanted
    return tuple(map(layout.index, wanted)) if all(axis in layout for axis in wanted) else None


def _is_basic(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether nothing but numbers and slices say which view to take."""
    return not leaves((Rows, Tensor), (args[1:], kwargs))


def axes_after(tokens: Tokens, axes: Axes, function: Any, args: Any, kwargs: Any) -> Axes | None:
    """Where a view of the whole tensor args[0] has its tokens."""
    if not _is_basic(args, kwargs):
        return None
    rest = [size for axis, size in enumerate(args[0].shape) if axis not in axes]
    data = torch.empty(1, *rest, dtype=args[0].dtype, device="meta")
    try:
        view = function(_outline(tokens, axes, data), *args[1:], **kwargs)
    except RuntimeError:  # It merges the tokens' axes with others.
        return None
    return _token_axes(tokens, view) if isinstance(view, Tensor) else None


def view(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Rows, or a tuple of them. None unless every token stays, in its place."""
    x = args[0]
    if not isinstance(x, Rows) or not _is_basic(args, kwargs):
        return None
    for copies in (False,) if x.data.is_contiguous() else (False, True):
        data = x.data.contiguous() if copies else x.data
        try:
            views = function(_outline(x.tokens, x.axes, data), *args[1:], **kwargs)
        except RuntimeError:
            continue
        is_one = isinstance(views, Tensor)
        found = [_viewed(x.tokens, data, view) for view in ([views] if is_one else views)]
        if None not in found:
            return found[0] if is_one else tuple(found)
    return None


def _viewed(tokens: Tokens, data: Tensor, view: Tensor) -> Rows | None:
    if (axes := _token_axes(tokens, view)) is None or view.dtype != data.dtype:
        return None
    layout = zip(view.shape, view.stride(), strict=True)
    rest = [axis for i, axis in enumerate(layout) if i not in axes]
    sizes, strides = zip((len(data), data.stride(0)), *rest, strict=True)
    offset = view.storage_offset()
    if sizes == data.shape and strides == data.stride() and not offset:
        return Rows(tokens, axes, data)
    # The gradient of a plain view is free, and that of any other a copy.
    if data.is_contiguous() and _is_dense(sizes, strides, data.numel()):
        return Rows(tokens, axes, data.view(sizes))
    return Rows(tokens, axes, data.as_strided(sizes, strides, data.storage_offset() + offset))


def _is_dense(sizes: tuple[int, ...], strides: tuple[int, ...], count: int) -> bool:
    """Whether they run through `count` entries in order."""
    step = 1
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return step == count
