"""torch's views, for sizes that may be symbols. Each rule holds for all their values."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from ._operations import Unrecordable
from ._sizes import parts, quotient, same


class View(NamedTuple):
    """Where a tensor's entries lie in its memory. The methods have the names of torch's."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[Any]) -> "View":
        return cls(tuple(shape), tuple(prod(shape[i + 1 :]) for i in range(len(shape))))

    def key(self) -> tuple[Any, ...]:
        """Equal for views that are the same for all values."""
        steps = [parts(stride) for size, stride in self._axes() if not same(size, 1)]
        return *map(parts, self.shape), *steps, self.offset

    def is_contiguous(self) -> bool:
        return self.key() == View.dense(self.shape)._replace(offset=self.offset).key()

    def _axes(self) -> list[tuple[Any, Any]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with(self, axes: Sequence[tuple[Any, Any]]) -> "View":
        return View(tuple(x[0] for x in axes), tuple(x[1] for x in axes), self.offset)

    def _axis(self, dim: int) -> int:
        return range(len(self.shape))[dim]

    def reshape(self, *shape: Any) -> "View":
        wanted = list(listed(shape))
        if free := [i for i, size in enumerate(wanted) if same(size, -1)]:
            wanted[free[0]] = 1
            wanted[free[0]] = prod(self.shape) // prod(wanted)
        if not same(prod(wanted), prod(self.shape)):
            raise Unrecordable(f"{self.shape} does not always make {wanted}.")
        runs: list[tuple[Any, Any]] = []  # Of evenly spaced entries: their count and their step.
        for size, stride in self._axes():
            if runs and same(runs[-1][1], size * stride):
                runs[-1] = runs[-1][0] * size, stride
            elif not same(size, 1):
                runs.append((size, stride))
        axes, rest, step = [], 1, 1
        for size in reversed(wanted):
            if same(rest, 1) and runs:
                rest, step = runs.pop()
            if (rest := quotient(rest, size)) is None:
                raise NeedsCopy
            axes.append((size, step))
            step = step * size
        return self._with(axes[::-1])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "View":
        shape, start, end = self.shape, self._axis(start_dim), self._axis(end_dim) + 1
        return self.reshape(*shape[:start], prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> "View":
        axis = self._axis(dim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def expand(self, *shape: Any) -> "View":
        wanted = listed(shape)
        old = [(1, 0)] * (len(wanted) - len(self.shape)) + self._axes()
        axes = []
        for (size, stride), new in zip(old, wanted, strict=True):
            stays = same(new, size) or same(new, -1)
            if not (stays or same(size, 1)):
                raise Unrecordable(f"{self.shape} does not always expand to {wanted}.")
            axes.append((size, stride) if stays else (new, 0))
        return self._with(axes)

    def transpose(self, dim0: int, dim1: int) -> "View":
        axes = self._axes()
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return self._with(axes)

    def unsqueeze(self, dim: int) -> "View":
        axes = self._axes()
        axes.insert(range(len(axes) + 1)[dim], (1, 1))
        return self._with(axes)

    def squeeze(self, dim: int) -> "View":
        return self.select(dim, 0) if self.shape[dim] == 1 else self

    def narrow(self, dim: int, start: int, length: int) -> "View":
        axes = self._axes()
        size, stride = axes[dim]
        if not 0 <= start <= start + length <= size:
            raise Unrecordable(f"An axis of {size} has no {length} entries from {start} on.")
        axes[dim] = length, stride
        return self._with(axes)._replace(offset=self.offset + start * stride)

    def select(self, dim: int, index: int) -> "View":
        view = self.narrow(dim, index + self.shape[dim] if index < 0 else index, 1)
        return view._with([x for i, x in enumerate(view._axes()) if i != self._axis(dim)])

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple["View", ...]:
        whole, sizes = self.shape[dim], split_size
        if isinstance(sizes, int):
            sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
        if sum(sizes) != whole:
            raise Unrecordable(f"{sizes} do not add up to {whole}.")
        starts = accumulate(sizes, initial=0)
        return tuple(self.narrow(dim, *piece) for piece in zip(starts, sizes, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["View", ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple["View", ...]:
        return tuple(self.select(dim, index) for index in range(self.shape[dim]))

    def indexed(self, index: Any) -> "View":
        entries = index if type(index) is tuple else (index,)
        view, axis = self, 0
        for entry in entries:
            if entry is None:
                view, axis = view.unsqueeze(axis), axis + 1
            elif entry is Ellipsis:
                axis += len(self.shape) - sum(x is not None for x in entries) + 1
            elif type(entry) is int:
                view = view.select(axis, entry)
            elif type(entry) is slice and entry.step is None:
                if entry.start is not None or entry.stop is not None:
                    kept = range(view.shape[axis])[entry]
                    view = view.narrow(axis, kept.start, len(kept))
                axis += 1
            else:
                raise Unrecordable("This index makes no view.")
        return view


class NeedsCopy(Unrecordable):
    """The entries do not always lie as that shape needs them."""


def listed(shape: Sequence[Any]) -> Sequence[Any]:
    """Sizes that were given one by one, or together."""
    return shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape


_OWN_NAMES = "reshape flatten unflatten expand transpose unsqueeze squeeze narrow select split"
#: By the name of torch's function or property. Each gives a View, or a tuple of them.
RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(View, name) for name in [*_OWN_NAMES.split(), "chunk", "unbind"]},
    "view": View.reshape,
    "__getitem__": View.indexed,
    **dict.fromkeys(["t", "T"], lambda view: view._with(view._axes()[::-1])),
    "mT": lambda view: view.transpose(-1, -2),
}
