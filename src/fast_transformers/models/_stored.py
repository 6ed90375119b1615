"""Each weight of a published checkpoint, as views of a LanguageModel's own."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._families import Part
from .._families.links import Link, find

HEAD = "lm_head.weight"
#: How a path in a Body starts, and how in a LanguageModel. The first that fits applies.
_STARTS = {"embedding.tokens": "embedding", "embedding.": "input_layer.", "stack.": "encoder."}
#: Where a block without a `feed_forward` has each of its matrices: in which Linear, and half.
_JOINED = {"gate": ("linear1", 0), "up": ("linear1", 1), "down": ("linear2", None)}


class Stored(NamedTuple):
    """Their weight is the rows of `views`, joined within each of `groups` equal shares."""

    name: str
    views: list[Tensor]
    groups: int = 1
    is_transposed: bool = False
    offset: int = 0  # Ours is theirs + offset.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = sum(map(len, self.views)), *self.views[0].shape[1:]
        return shape[::-1] if self.is_transposed else shape

    def _grouped(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 0, (self.groups, -1))

    def value(self) -> Tensor:
        x, *others = map(self._grouped, self.views)
        x = (torch.cat([x, *others], 1) if others else x).flatten(0, 1)
        x = x - self.offset if self.offset else x
        return x.t() if self.is_transposed else x

    def fill(self, x: Tensor) -> None:
        x = x.t() if self.is_transposed else x
        x, views = x.double() + self.offset if self.offset else x, map(self._grouped, self.views)
        pieces = self._grouped(x).split([len(view) // self.groups for view in self.views], 1)
        for view, piece in zip(views, pieces, strict=True):
            view.copy_(piece)


def stored_weights(
    model: Any, part: Part, links: Iterable[Link], within: nn.Module
) -> Iterator[Stored]:
    """Those that lie `within` a piece of the model. Their names lack the checkpoint's prefix."""
    inside = set(within.modules())
    if model.head in inside and model.head.weight is not model.embedding.weight:
        yield Stored(HEAD, [model.head.weight.detach()])
    for paths, theirs in links:
        first = _locate(model, paths[0])[0]
        if first not in inside:
            continue
        places = [_locate(model, path) for path in paths]
        groups = _locate(model, paths[0].rpartition(".")[0])[0].n_heads if theirs.by_head else 1
        is_transposed = part.is_transposed and isinstance(first, nn.Linear)
        for name, _ in first.named_parameters(recurse=False):
            weights = [(getattr(module, name).detach(), half) for module, half in places]
            views = [x if half is None else x.chunk(2)[half] for x, half in weights]
            views = [x[:, None] if theirs.has_middle_axis else x for x in views]
            yield Stored(
                f"{theirs.path}.{name}", views, groups, is_transposed, int(theirs.plus_one)
            )


def _locate(model: nn.Module, path: str) -> tuple[Any, int | None]:
    """The module at a Body's path, or None, and which half of its rows is meant, if not all."""
    start = next(x for x in _STARTS if path.startswith(x))
    path = _STARTS[start] + path.removeprefix(start)
    block, _, matrix = path.partition(".feed_forward.")
    if matrix and find(model, f"{block}.feed_forward") is None:
        return find(model, f"{block}.{_JOINED[matrix][0]}"), _JOINED[matrix][1]
    return find(model, path), None
