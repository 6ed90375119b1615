"""Attention as a part you can swap."""

from .backends import use_backend

__all__ = ["use_backend"]
