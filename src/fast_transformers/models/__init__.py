"""Whole models, which train, generate, load published checkpoints and save themselves."""

from ._language_model import LanguageModel
from ._prompt_cache import PromptCache

__all__ = ["LanguageModel", "PromptCache"]
