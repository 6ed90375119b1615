"""Argument checks for the low-level modules, which describe each tensor by one letter per axis."""

import torch
from torch import Tensor

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Layout:
    """Collects the size that each letter stands for, and refuses a tensor that disagrees."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._device: torch.device | None = None

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __setitem__(self, axis: str, size: int) -> None:
        self._sizes[axis] = size

    def floats(self, axes: str, **tensors: Tensor | None) -> "Layout":
        """Check floating-point tensors, named as the caller knows them. None passes."""
        return self._check(axes, tensors, floating=True)

    def integers(self, axes: str, **tensors: Tensor | None) -> "Layout":
        """Check integer tensors, named as the caller knows them. None passes."""
        return self._check(axes, tensors, floating=False)

    def _check(self, axes: str, tensors: dict[str, Tensor | None], floating: bool) -> "Layout":
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
            if not (tensor.is_floating_point() if floating else tensor.dtype in _INTEGERS):
                kind = "a floating-point" if floating else "an integer"
                raise ValueError(f"{name} must have {kind} dtype, got {tensor.dtype}.")
            self._device = self._device or tensor.device
            if tensor.device != self._device:
                raise ValueError(f"{name} is on {tensor.device}; move it to {self._device}.")
            self._check_shape(name, tensor.shape, axes)
        return self

    def _check_shape(self, name: str, shape: torch.Size, axes: str) -> None:
        found = dict(zip(axes, shape, strict=False))
        known = [axis for axis in axes if axis in self._sizes]
        if len(shape) != len(axes) or any(found[axis] != self[axis] for axis in known):
            wanted = ", ".join(f"{axis}={self[axis]}" if axis in known else axis for axis in axes)
            raise ValueError(f"{name} must have shape ({wanted}), got {tuple(shape)}.")
        self._sizes.update(found)


def check_range(name: str, values: Tensor, highest: int) -> None:
    """Refuse integers outside 0..highest."""
    if values.numel():
        low, high = (int(bound) for bound in values.aminmax())
        if low < 0 or high > highest:
            raise ValueError(f"{name} must lie in 0..{highest}, got {low if low < 0 else high}.")
