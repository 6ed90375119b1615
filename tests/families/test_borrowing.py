"""A borrowed body is the stack of transformers whose weights it holds."""

import copy
import subprocess
import sys

import pytest
import torch
from families.drawn import DECODERS, ENCODER_DECODERS, FAMILIES, draw
from torch.testing import assert_close

from fast_transformers._families import Unimplemented, part_for
from fast_transformers._layers.quantizing import quantize_layers
from fast_transformers.utils import to_recurrent

NAMES = {
    "attention_mask": "real",
    "position_ids": "positions",
    "token_type_ids": "types",
    "encoder_hidden_states": "memory",
    "encoder_attention_mask": "memory_real",
}
INPUTS = "input_ids", "inputs_embeds", "input_features", "pixel_values"


def stack_calls(model, inputs):
    """Each stack of the model, with the keywords that it is called with."""
    stacks, calls = [x for x in model.modules() if part_for(x)], []

    def note(stack, args, kwargs):
        first = "pixel_values" if "ViT" in type(stack).__name__ else "input_ids"
        first = "input_features" if type(stack).__name__ == "WhisperEncoder" else first
        given = dict(zip([first], args, strict=False)) | kwargs
        known = {x: y for x, y in given.items() if x in (*NAMES, *INPUTS) and y is not None}
        calls.append((stack, known))

    hooks = [x.register_forward_pre_hook(note, with_kwargs=True) for x in stacks]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    assert len(calls) == len(stacks) > 0
    return calls


def run(stack, given, body=None, **options):
    part = part_for(stack)
    x = next(given[name] for name in INPUTS if name in given)
    ours = {NAMES[name]: y for name, y in given.items() if name in NAMES}
    ours = {x: y.bool() if "real" in x else y for x, y in ours.items() if x not in part.ignores}
    body = body or part.borrow(stack)
    return body(part.embed(stack, x) if part.embed else x, **ours, **options)


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def gradients(stack, y):
    weights = [x for x in stack.parameters() if x.requires_grad]
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)) / y.shape[-1]
    return torch.autograd.grad(y, weights, direction, allow_unused=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_those_of_transformers(family, seed):
    for stack, given in stack_calls(*draw(family, seed)):
        body, expected = part_for(stack).borrow(stack), stack(**given).last_hidden_state
        own = set(map(id, stack.parameters()))
        assert all(id(x) in own for x in body.parameters())
        assert not set(body.modules()) & set(stack.modules())
        real = given.get("attention_mask", torch.ones(expected.shape[:2]))[..., None]
        # Padding that sees no key at all gets the mean of all values in T5, later ones included.
        has_blind_rows = family == "t5" and body.causal and not real[:, 0].all()
        compared = real if has_blind_rows else 1
        with torch.no_grad():
            close(run(stack, given, body) * compared, expected * compared)
            close(run(stack, given, body, skip_padding=True), expected * real)
        skips = seed >= 2 or has_blind_rows
        found = gradients(stack, run(stack, given, body, skip_padding=skips))
        close(found, gradients(stack, expected * real if skips else expected))
