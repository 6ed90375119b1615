"""A file per published family: which of our layers it is. Nothing here imports transformers."""

import sys

from torch import nn

from . import (
    bart,
    bert,
    distilbert,
    gemma3,
    gpt2,
    llama,
    marian,
    mistral,
    modernbert,
    mpnet,
    qwen2,
    qwen3,
    qwen3_5,
    roberta,
    t5,
    vit,
    whisper,
    xlm_roberta,
)
from .body import Body
from .part import Part
from .plan import Unimplemented

__all__ = ["LANGUAGE_MODELS", "PARTS", "Body", "Part", "Unimplemented", "part_for"]

_ENCODERS = bert, roberta, xlm_roberta, distilbert, mpnet, modernbert, vit
_ENCODER_DECODERS = t5, bart, marian, whisper
_DECODERS = llama, qwen2, qwen3, qwen3_5, mistral, gpt2, gemma3

PARTS: list[Part] = [
    x
    for family in (*_ENCODERS, *_ENCODER_DECODERS, *_DECODERS)
    for x in vars(family).values()
    if isinstance(x, Part)
]
#: Those that LanguageModel loads, by their model_type.
LANGUAGE_MODELS = {x.files.model_type: x for x in PARTS if x.files.model_type}


def part_for(module: nn.Module) -> Part | None:
    """The part that can borrow this module of transformers. No part knows a subclass."""
    kind = type(module)
    for part in PARTS:
        folder, _, name = part.name.partition(".")
        if name == kind.__name__ and part.is_borrowed and part.applies(module):
            source = sys.modules.get(f"transformers.models.{folder}.modeling_{folder}")
            if getattr(source, name, None) is kind:
                return part
    return None
