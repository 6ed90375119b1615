"""A body's pass is one native call, from one recording for all lengths and batch sizes."""

import random

import pytest
import torch
from families.drawn import FAMILIES, VOCABULARY, draw
from pass_helpers import as_one_call, plainly, recordings
from torch.testing import assert_close

from fast_transformers._families import part_for
from fast_transformers._layers.quantizing import quantize_layers


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def bodies(family, form=torch.float32):
    model, _ = draw(family, 0)
    quantize_layers(model) if form == "int8" else model.to(form)
    return [
        (part_for(x).borrow(x), model.config.hidden_size) for x in model.modules() if part_for(x)
    ]


def padded(batch, length):
    real = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    real[0] = torch.arange(length) < length - 1
    return real


@pytest.mark.parametrize("form", [torch.float32, "int8", torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_recording_serves_every_size(family, form):
    rng, dtype = random.Random(family), torch.float32 if form == "int8" else form
    # A last bit can move an int8 input to the next step.
    tolerance = {torch.float32: 2e-5, "int8": 0.05, torch.bfloat16: 0.15}[form]
    for body, width in bodies(family, form):
        for padding in "none", "masked", "skipped":
            with recordings() as made:
                for batch, length in (1, 3), (4, 4), (rng.randint(1, 3), rng.randint(5, 9)):
                    x = torch.randint(VOCABULARY, (batch, length))
                    if body.embedding.tokens is None:
                        x = torch.randn(batch, length, width, dtype=dtype)
                    options = {"skip_padding": padding == "skipped"}
                    options["real"] = None if padding == "none" else padded(batch, length)
                    if body.cross:
                        keys = rng.randint(3, 30)
                        options["memory"] = torch.randn(batch, keys, width, dtype=dtype)
                        options["memory_real"] = padded(batch, keys)
                    y, expected = as_one_call(body, x, **options), plainly(body, x, **options)
                    assert_close(y, expected, atol=tolerance, rtol=tolerance)
            assert len(made) <= 1


@pytest.mark.parametrize("form", [torch.float32, "int8"], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (3, 3)])
def test_the_pooler_is_part_of_the_call(form, shape):
    ((body, _),), ids = bodies("bert", form), torch.randint(VOCABULARY, shape)
    found, tolerance = as_one_call(body, ids, pool=True), 0.05 if form == "int8" else 2e-5
    assert_close(found, plainly(body, ids, pool=True), atol=tolerance, rtol=tolerance)
    assert_close(found[1], body.pooler(found[0][:, 0]).tanh())


@pytest.mark.parametrize("form", [torch.float32, "int8"], ids=str)
@pytest.mark.parametrize(("name", "bad"), [("inputs", VOCABULARY), ("inputs", -1), ("types", 3)])
@pytest.mark.parametrize("batch", [1, 2])
def test_ids_out_of_range_still_raise(form, name, bad, batch):
    ((body, _),) = bodies("bert", form)
    given = {x: torch.zeros(batch, 5, dtype=torch.int64) for x in ("inputs", "types")}
    as_one_call(body, **given)
    given[name][-1, 3] = bad
    with pytest.raises(IndexError, match="is outside"):
        body(**given)
    with pytest.raises(IndexError, match="A position"):
        body(torch.zeros(1, 200, dtype=torch.int64))


def test_a_bias_by_distance_follows_its_weights():
    ((body, _),) = bodies("mpnet")
    ids = torch.randint(3, VOCABULARY, (2, 7))
    before = as_one_call(body, ids)
    body.stack.layers[0].attention.inner_attention.distance_bias.table.weight.data.normal_()
    assert_close(as_one_call(body, ids), plainly(body, ids))
    assert not torch.allclose(body(ids), before)
