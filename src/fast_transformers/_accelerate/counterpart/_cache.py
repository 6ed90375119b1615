"""transformers' DynamicCache, with layers that hold our StoredKeys.

The cache stays the object that its user or `generate` made. Only the class of its layers changes,
and only while they are asked for nothing but their length, a reordering or a crop. Anything else
reads `keys` or `values`, which turns that layer back into transformers' own, with its own tensors.
So do copies and pickles. The next step takes it over again.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..._support.plain import is_shipped_function
from ..._support.torch_internals.tensors import is_strided, unobserved
from ...recurrent.stored import Shape, StoredKeys, Unfit

#: The latest change to each state, and its result. Layers ask for it in turn, and must get one.
_changes: "WeakKeyDictionary[StoredKeys, tuple[Hashable, StoredKeys | None]]" = WeakKeyDictionary()


def _releasing(name: str) -> property:
    def write(layer: "StoredLayer", value: Any) -> None:
        StoredLayer.release(layer)
        setattr(layer, name, value)

    def read(layer: "StoredLayer") -> Any:
        StoredLayer.release(layer)
        return getattr(layer, name)

    return property(read, write)


class StoredLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A DynamicLayer, while its keys and values are a part of some StoredKeys."""

    _plain: Any = DynamicLayer
    _place: tuple[StoredKeys, int]  # The state, and this layer's index in it.
    keys, values = _releasing("keys"), _releasing("values")

    def __reduce_ex__(self, protocol: Any) -> Any:
        StoredLayer.release(self)
        return self.__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return self._place[0].length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if beam_idx.dim() == 1 and beam_idx.dtype in (torch.int32, torch.int64):
            indices = tuple(beam_idx.tolist())
            if self._change(indices, lambda stored: stored.reorder(indices)):
                return
        self._plain.reorder_cache(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        if not self._change(count, lambda stored: self._cropped(stored, count)):
            self._plain.crop(self, tokens_to_remove)

    def _cropped(self, stored: StoredKeys, count: int) -> StoredKeys | None:
        return stored.truncate(stored.length - count) if 0 <= count < stored.held else None

    def _change(self, what: Hashable, change: Callable[[StoredKeys], StoredKeys | None]) -> bool:
        stored, index = self._place
        latest, changed = _changes.get(stored, (None, None))
        if latest != what:
            if (changed := change(stored)) is None:
                return False
            changed = None if changed is stored else changed  # Or it would keep itself alive.
            _changes[stored] = what, changed
        if changed is not None:
            self.hold(changed, index)
        return True

    def hold(self, stored: StoredKeys, index: int) -> None:
        self._place = stored, index

    def release(self) -> None:
        """Safe to repeat, as threads do that copy one prompt's cache."""
        own = vars(self)
        if (place := own.get("_place")) is not None:
            own["keys"], own["values"] = place[0].layer(place[1])
            self.__class__ = _PLAIN[type(self)]
            own.pop("_place", None)


class StoredWindowLayer(StoredLayer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    _plain = DynamicSlidingWindowLayer

    def hold(self, stored: StoredKeys, index: int) -> None:
        self._place, self.cumulative_length = (stored, index), stored.length

    def _cropped(self, stored: StoredKeys, count: int) -> StoredKeys | None:
        if stored.length >= self.sliding_window and not self.record_past:
            return None  # transformers has the error for that.
        cropped = super()._cropped(stored, count)
        return cropped and cropped.last(self.sliding_window - 1)


_HOLDING: dict[Any, Any] = {x._plain: x for x in (StoredLayer, StoredWindowLayer)}
_PLAIN: dict[type, Any] = {x: plain for plain, y in _HOLDING.items() for x in (plain, y)}
_is_shipped = lru_cache(16)(is_shipped_function)
_METHODS = frozenset(["update", "get_seq_length", "get_mask_sizes"])


class Group(NamedTuple):
    """Layers of a cache that keep the same positions, and so share one state."""

    layers: list[Any]
    window: int | None  # That of transformers' layers.
    keeps_all: bool  # Even what has left the window, until the next crop.
    in_bytes: bool

    def stored(self, batch: int, shape: Shape) -> StoredKeys:
        """What the layers hold. They stay as they are."""
        shape = shape._replace(in_bytes=self.in_bytes)
        stored = self._shared(batch, shape) or self._copied(batch, shape)
        if stored.held < min(stored.length, (self.window or 1) - 1):
            raise Unfit("the cache was cropped to less than its window")
        return stored

    def _shared(self, batch: int, shape: Shape) -> StoredKeys | None:
        places = [getattr(x, "_place", None) for x in self.layers]
        if places[0] is None:
            return None
        stored: StoredKeys = places[0][0]
        is_whole = places == [(stored, i) for i in range(stored.layers)]
        return stored if is_whole and (stored.batch, stored.shape) == (batch, shape) else None

    def _copied(self, batch: int, shape: Shape) -> StoredKeys:
        stored = StoredKeys.empty(batch, len(self.layers), shape)
        length, *others = {layer.get_seq_length() for layer in self.layers}
        if others:
            raise Unfit("the cache's layers differ in length")
        if not length:
            return stored
        pairs = [(layer.keys, layer.values) for layer in self.layers]
        held = pairs[0][0].shape[-2]
        expected = (batch, shape.heads, held, shape.width), shape.dtype
        tensors = [x for pair in pairs for x in pair]
        if not all(is_strided(x) and (x.shape, x.dtype) == expected for x in tensors):
            raise Unfit("the cache holds tensors of another shape, dtype or device")
        if not unobserved(*tensors) or held > length:
            raise Unfit("the cache holds tensors that need gradients, or more than it counts")
        stored = stored.extended(held)
        stored.forgotten = length - held
        for index, pair in enumerate(pairs):
            stored.fill(index, *pair)
        return stored

    def release(self) -> None:
        for layer in self.layers:
            StoredLayer.release(layer)

    def hold(self, stored: StoredKeys) -> None:
        if self.window is not None and not self.keeps_all:
            stored = stored.last(self.window - 1)
        for index, layer in enumerate(self.layers):
            if kind := _HOLDING.get(type(layer)):
                if not layer.is_initialized:
                    layer.lazy_initialization(*2 * [torch.empty(0, dtype=stored.shape.dtype)])
                layer.keys = layer.values = None
                layer.__class__ = kind
            layer.hold(stored, index)


def grouped(
    cache: Any, windows: Sequence[int | None], in_bytes: Container[int] = ()
) -> tuple[list[Group], list[int]]:
    """The groups of a cache, and that of each layer. `windows` are the most keys that those see.

    The layers whose numbers are `in_bytes` hold int8 rows.
    """
    if type(cache) is not DynamicCache or cache.offloading or vars(cache).keys() & _METHODS:
        raise Unfit(f"the cache is a {type(cache).__name__}, and no plain DynamicCache")
    if not all(map(_is_shipped, (DynamicCache.update, *(x.update for x in _HOLDING)))):
        raise Unfit("transformers' caches are patched")
    layers: list[Any] = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:  # As its first update would.
        layers += [StoredLayer._plain() for _ in range(len(windows) - len(layers))]
    if len(layers) < len(windows):
        raise Unfit("the cache has fewer layers than the model")
    numbers: dict[tuple[int | None, bool, bool], int] = {}
    groups: list[Group] = []
    places = []
    for number, (layer, window) in enumerate(zip(layers, windows, strict=False)):
        kind = _PLAIN.get(type(layer))
        if kind is None or not _METHODS.isdisjoint(vars(layer)):
            raise Unfit(f"the cache has a {type(layer).__name__} that is not plain")
        key: tuple[int | None, bool, bool] = None, True, number in in_bytes
        if kind is DynamicSlidingWindowLayer:
            if window is None or layer.sliding_window != window or window < 2:
                raise Unfit("the cache's windows are not the model's")
            key = window, layer.record_past, number in in_bytes
        if key not in numbers:
            numbers[key] = len(groups)
            groups.append(Group([], *key))
        groups[numbers[key]].layers.append(layer)
        places.append(numbers[key])
    return groups, places
