"""Attention as a part you can swap."""

from . import _old_names  # noqa: F401 (importing it lets old pickles open)
from ._accelerate import accelerate, quantize
from ._swap import swap_attention
from .backends import use_backend

__all__ = ["accelerate", "quantize", "swap_attention", "use_backend"]
