"""How the objects that make_format_2.py saves are called."""

import tempfile
from pathlib import Path

import torch
from conformance import saved_models as saved

from fast_transformers import accelerate
from fast_transformers.models import LanguageModel

TOKENS = torch.tensor([[1, 5, 2, 7, 3, 3]])


class Subclass(LanguageModel):
    def __init__(self, encoder, gain):
        super().__init__(8, encoder)
        self.gain = gain

    def forward(self, *arguments, **options):
        return self.gain * super().forward(*arguments, **options)


def with_weights(builder, state_dict):
    model = builder.get().eval()
    model.load_state_dict(state_dict)
    return model(saved.X)


def logits(model):
    return model(TOKENS)


def generated(model):
    return model(TOKENS), torch.tensor(model.generate(TOKENS, 3))


def opened(kind, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return kind.from_pretrained(folder)


def from_folder(kind, files):
    """What the model gives, and again once this release has saved it."""
    model = opened(kind, files)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        again = kind.from_pretrained(folder)
    trainable = torch.tensor([x.requires_grad for x in model.parameters()])
    return model(TOKENS), again(TOKENS), trainable, torch.tensor(model.stop_tokens)


def before_and_after_removal(call, model):
    before = call(model)
    accelerate(model).remove()
    return before, call(model)


def on_x(model):
    return model(saved.X)
