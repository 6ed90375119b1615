"""How saved models are called, and the user's classes in them. It runs with either library."""

import io
import zlib

import torch

from fast_transformers.attention import FullAttention
from fast_transformers.events import Event, QKVEvent
from fast_transformers.feature_maps import RandomFourierFeatures
from fast_transformers.masking import LengthMask, TriangularCausalMask
from fast_transformers.transformers import TransformerEncoderLayer

LENGTH, WIDTH = 6, 4
X = (torch.arange(2 * LENGTH * WIDTH) ** 2 % 17 / 8 - 1).view(2, LENGTH, WIDTH)
MEMORY = X[:, 1:].flip(2) * 1.5
MEMORY_LENGTHS = LengthMask(torch.tensor([5, 3]))
EVENTS = []


class HalvedAttention(FullAttention):
    def forward(self, *args):
        return super().forward(*args) / 2


class ScaledLayer(TransformerEncoderLayer):
    def __init__(self, attention, d_model, d_ff, gain=3.0):
        super().__init__(attention, d_model, d_ff)
        self.gain = gain

    def forward(self, x, **masks):
        return super().forward(self.gain * x, **masks)


class SquaredFeatures(RandomFourierFeatures):
    def forward(self, x):
        return (x @ self.omega).square()


def is_qkv(event):
    return isinstance(event, QKVEvent)


def remember(event):
    EVENTS.append(type(event))


def run(model, kind, state=None):
    """The (2, LENGTH, WIDTH) output of a model of that kind."""
    lengths = MEMORY_LENGTHS
    if kind == "encoder":
        return model(X)
    if kind == "padded encoder":
        return model(X, length_mask=LengthMask(torch.tensor([LENGTH, 2])))
    if kind == "causal encoder":
        return model(X, TriangularCausalMask(LENGTH))
    if kind == "decoder":
        return model(X, MEMORY, TriangularCausalMask(LENGTH), memory_length_mask=lengths)
    context, outputs = (MEMORY, lengths) if kind == "recurrent decoder" else (), []
    for token in X.unbind(1):
        y, state = model(token, *context, state=state)
        outputs.append(y)
    return torch.stack(outputs, 1)


def dump(thing):
    torch.save(thing, file := io.BytesIO())
    return zlib.compress(file.getvalue(), 9)


def load(file):
    """What torch.save wrote, from its compressed bytes."""
    return torch.load(io.BytesIO(zlib.decompress(file)), weights_only=False)


def run_built(builder, kind):
    torch.manual_seed(0)
    return run(builder.get().eval(), kind)


def after_scaling(model, twin):
    """The twin's output once its model has changed."""
    for weight in model.parameters():
        weight.mul_(2)
    return run(twin, "recurrent encoder")


def on_one_rank(model):
    group = torch.distributed
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        return model(X)
    finally:
        group.destroy_process_group()


def count_events(model):
    seen = []
    model.event_dispatcher.listen(Event, seen.append)
    model(X)
    model.event_dispatcher.clear()
    return len(seen)


def hidden_states(model):
    return model(torch.tensor([[1, 5, 2, 7, 3, 3]])).last_hidden_state
