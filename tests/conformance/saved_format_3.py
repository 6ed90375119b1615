"""How the objects that make_format_3.py saves are called."""

import copy
import tempfile

import torch
from conformance import saved_format_2 as second

from fast_transformers import quantize
from fast_transformers.models import LanguageModel

TOKENS = second.TOKENS
WIDE = (torch.arange(2 * 3 * 64) ** 2 % 17 / 8 - 1).view(2, 3, 64)
PADDED = (torch.arange(8 * 40) ** 2 % 7).view(8, 40)
REAL = torch.arange(40) < torch.tensor([40, 3, 9, 5, 2, 12, 7, 4])[:, None]


def on_wide(model):
    return model(WIDE)


def logits(model):
    return model(TOKENS).logits


def real_states(model):
    return model(PADDED, attention_mask=REAL.long()).last_hidden_state[REAL][::9]


def ties(model):
    """For each entry of its state_dict, the first that has the same memory."""
    addresses = [x.data_ptr() for _, x in sorted(model.state_dict().items())]
    return torch.tensor([addresses.index(x) for x in addresses])


def with_ties(call, model):
    return call(model), call(copy.deepcopy(model)), ties(model)


def int8_folder(files):
    """What the model gives, and again once this release has saved it."""
    model = second.opened(LanguageModel, files)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        again = LanguageModel.from_pretrained(folder)
    assert len(model.generate(TOKENS, 3)[0]) == 3
    return model(TOKENS), again(TOKENS), ties(model), ties(again)


def int8_state_dict(call, floats, state_dict):
    quantize(floats)
    floats.load_state_dict(state_dict)
    return call(floats)


def next_step(twin, state, width):
    return twin(WIDE[:, 0, :width], state=state)[0]
