"""Whole models, which train, generate, load published checkpoints and save themselves."""

from ._language_model import LanguageModel

__all__ = ["LanguageModel"]
