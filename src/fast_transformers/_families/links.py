"""Which of their modules is which of ours. Borrowing, loading and export read the same table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn


class Their(NamedTuple):
    """One of their modules, whose weights are stored otherwise than ours."""

    path: str
    other_path: str | None = None  # Where it is in the models that have nothing at `path`.
    plus_one: bool = False  # Ours is theirs + 1.
    by_head: bool = False  # It joins several of ours head by head, and not one after the other.
    has_middle_axis: bool = False  # Of size 1.


#: From our path to theirs. Several of ours are one of theirs, with their rows joined.
Table = dict[Any, str | Their | None]

QKV = tuple(f"attention.{x}_projection" for x in ("query", "key", "value"))
#: The table of an encoder's DistanceBias, which its other layers share.
BIAS = "stack.layers.0.attention.inner_attention.distance_bias.table"


class Link(NamedTuple):
    ours: tuple[str, ...]
    theirs: Their


def attention(ours: str, theirs: str, children: str) -> Table:
    """The entries for an attention layer, whose four Linears are named in `children`."""
    pairs = zip(("query", "key", "value", "out"), children.split(), strict=True)
    return {f"{ours}.{role}_projection": f"{theirs}.{child}" for role, child in pairs}


def expanded(table: Table, our_prefix: str, their_prefix: str) -> Iterator[Link]:
    for key, value in table.items():
        theirs = value if isinstance(value, Their) else Their(str(value))
        ours = tuple(our_prefix + x for x in (key if isinstance(key, tuple) else [key]))
        other_path = theirs.other_path and their_prefix + theirs.other_path
        yield Link(ours, theirs._replace(path=their_prefix + theirs.path, other_path=other_path))


def find(root: nn.Module, path: str) -> Any:
    """The module at a path, or None."""
    found: Any = root
    for name in path.split("."):
        found = None if found is None else found._modules.get(name)
    return found
