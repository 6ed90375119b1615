"""Layers that own int8 weights. They are for inference, and refuse whatever would change those."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._support.torch_internals.modes import as_plain_tensors, map_instances
from .._support.torch_internals.tensors import without_memory
from .._support.values import require
from ..backends.int8 import packed_shape, unpack
from ..functional import int8

_METADATA = frozenset(
    "__get__ size dim numel __len__ is_floating_point element_size __hash__".split()
)
_WRITES = frozenset("__set__ __setitem__ __iadd__ __isub__ __imul__ __itruediv__".split())


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"A quantised layer cannot {what}. Do that to the float model, and then quantise it."
    )


class FrozenWeight(Tensor):
    """A quantised layer's `weight`, for code that reads it. Its floats exist only while in use."""

    values: Callable[[], Tensor]

    @classmethod
    def of(cls, values: Callable[[], Tensor], shape: Any, like: Tensor) -> Tensor:
        weight: Any = without_memory(cls, shape, like.dtype, like.device)
        weight.values = values
        return weight  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA and getattr(getattr(func, "__self__", 0), "__name__", "") not in (
            "data",
            "T",
            "mT",
        ):
            with as_plain_tensors():
                return func(*args, **kwargs)
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", (*args, *kwargs.values())[0] if writes else None)
        if isinstance(target, cls):
            _refuse("have its weight changed")
        made: list[Tensor] = []

        def floats(weight: Any) -> Tensor:
            made.append(weight.values())
            return made[-1]

        def frozen_if_view(y: Tensor) -> Tensor:
            is_view = any(y.untyped_storage() is x.untyped_storage() for x in made)
            return cls.of(lambda: y, y.shape, y) if is_view else y

        args, kwargs = map_instances(cls, floats, (args, kwargs))
        return map_instances(Tensor, frozen_if_view, func(*args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_instances(cls, lambda x: x.values(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _NoGradient(torch.autograd.Function):
    """A forward with gradients on still works. Only the backward pass fails."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], *causes: Tensor | None) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        _refuse("be trained, or pass gradients on")


class Quantized(nn.Module):
    """`packed` is in the format of `backends.int8`. `like` follows the model's dtype and device."""

    packed: Tensor
    like: Tensor
    transposed = False  # Whether the float layer kept its weight as (inputs, outputs).

    def _hold(self, packed: Tensor, dtype: torch.dtype) -> None:
        self.register_buffer("packed", packed)
        self.register_buffer("like", packed.new_empty(0, dtype=dtype), persistent=False)

    @property
    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        (rows, width), packed, like = self._shape, self.packed, self.like

        def values() -> Tensor:
            weight = unpack(packed, torch.arange(rows, device=packed.device), width).to(like.dtype)
            return weight.t() if self.transposed else weight

        return FrozenWeight.of(values, (width, rows) if self.transposed else (rows, width), like)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _refuse("be given another weight")
        super().__setattr__(name, value)

    def _guarded(self, compute: Callable[[], Tensor], *inputs: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled():
            return compute()
        # In training mode, somebody may count on a gradient for the weight itself.
        anchor = torch.empty(0, requires_grad=True) if self.training else None
        return _NoGradient.apply(compute, anchor, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    # A state_dict has it under `weight`. Its shape then fits no float layer, so that even a lenient
    # load fails, where a key of another name would leave that layer with random weights.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination.pop(f"{prefix}packed")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            if weight.dtype is not torch.uint8:
                _refuse("load a float weight")
            state_dict[f"{prefix}packed"] = weight
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return "{} × {}".format(*self._shape)


class QuantizedLinear(Quantized):
    """What `quantize` makes of a Linear."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._hold(torch.zeros(packed_shape(*self._shape), dtype=torch.uint8), torch.float32)
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, input: Tensor) -> Tensor:
        return self.project(input)

    def project(self, x: Tensor, activation: str = "none") -> Tensor:
        if hasattr(x, "by_rows"):  # Its padding is being skipped.
            return x.by_rows(lambda rows: self.project(rows, activation))  # type: ignore[no-any-return]
        bias: Any = self.bias
        return self._guarded(
            lambda: int8.linear(x, self.packed, bias, self._shape, activation), x, bias
        )


class QuantizedEmbedding(Quantized):
    """What `quantize` makes of an Embedding."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self._hold(torch.zeros(packed_shape(*self._shape), dtype=torch.uint8), torch.float32)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"The indices are {input.dtype}, but must be int32 or int64.")
        problem = f"An index is outside the embedding, which has {self.num_embeddings} rows."
        require(((input >= 0) & (input < self.num_embeddings)).all(), problem, IndexError)
        return self.rows(input.long())

    def rows(self, tokens: Tensor) -> Tensor:
        """For int64 tokens that are known to exist."""
        return self._guarded(lambda: int8.lookup(tokens, self.packed, self._shape, self.like))
