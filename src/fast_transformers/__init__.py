"""Attention as a part you can swap."""

from . import _old_names  # noqa: F401 (importing it lets old pickles open)
from ._accelerate import accelerate
from .backends import use_backend

__all__ = ["accelerate", "use_backend"]
