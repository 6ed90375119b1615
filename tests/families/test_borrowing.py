"""A borrowed body is the stack of transformers whose weights it holds."""

import copy
import dataclasses
import re
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import transformers
from families.drawn import DECODERS, ENCODER_DECODERS, FAMILIES, draw
from torch.testing import assert_close

from fast_transformers._families import PARTS, Unimplemented, part_for
from fast_transformers._layers.quantizing import quantize_layers
from fast_transformers.events import Event, EventDispatcher
from fast_transformers.utils import to_recurrent

NAMES = {
    "attention_mask": "real",
    "position_ids": "positions",
    "token_type_ids": "types",
    "encoder_hidden_states": "memory",
    "encoder_attention_mask": "memory_real",
}
HEADS = re.compile("classif|qa_|summary")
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


@pytest.mark.parametrize("family", [x for x in FAMILIES if x != "vit"])
@torch.no_grad()
def test_holes_embeddings_positions_and_types(family):
    stack, given = stack_calls(*draw(family, 0))[-1]
    ids, real = given.pop("input_ids"), given["attention_mask"]
    real[0, 2:5] = 0
    vectors = {"inputs_embeds": stack.get_input_embeddings()(ids)}
    placed = {"input_ids": ids, "position_ids": torch.randint(2, 40, ids.shape)}
    typed = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
    for more in vectors, placed, typed:
        expected = stack(**given | more).last_hidden_state
        close(run(stack, given | more), expected)
        close(run(stack, given | more, skip_padding=True), expected * real[..., None])


def test_a_listener_hears_nothing_of_it():
    ((stack, given),) = stack_calls(*draw("mpnet", 0))
    dispatcher, heard = EventDispatcher.get(), []
    dispatcher.listen(Event, listener := heard.append)
    try:
        run(stack, given, skip_padding=True)
    finally:
        dispatcher.remove(listener)
    assert heard == []


def test_skipped_padding_is_not_computed():
    ((stack, given),) = stack_calls(*draw("modernbert", 1))
    body, seen = part_for(stack).borrow(stack), []
    body.stack.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    run(stack, given, body, skip_padding=True)
    assert seen == [(1, given["attention_mask"].sum())]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_follows_the_weights_in_floats_and_in_int8(family):
    sizes = {"hidden_size": 64} if family != "distilbert" else {"dim": 64}
    model, inputs = draw(family, 0, **sizes)
    for in_int8 in False, True:
        assert not in_int8 or quantize_layers(model).done
        for stack, given in stack_calls(model, inputs):
            body = part_for(stack).borrow(stack)
            before = run(stack, given, body)
            for x in stack.parameters():
                x.copy_(0.9 * x)
            found, expected = run(stack, given, body), stack(**given).last_hidden_state
            # In int8, a last bit may tip the rounding of an input.
            assert (found - expected).norm() < (0.02 if in_int8 else 1e-5) * expected.norm()
            assert (before - expected).norm() > 0.05 * expected.norm()


@pytest.mark.parametrize("family", [*DECODERS, *ENCODER_DECODERS])
@torch.no_grad()
def test_a_causal_stack_steps(family):
    stack, given = stack_calls(*draw(family, 1))[-1]
    body, real = part_for(stack).borrow(stack), given["attention_mask"].bool()
    x, twin = body.embedding(given["input_ids"]), to_recurrent(body.stack)
    memory = [given[name] for name in NAMES if name.startswith("encoder") and name in given]
    y, state = twin.prefill(x[:, :8], *memory, length_mask=real[:, :8])
    outputs = list(y.unbind(1))
    for token in x[:, 8:].unbind(1):
        y, state = twin(token, *memory, state=state)
        outputs.append(y)
    close(torch.stack(outputs, 1)[real], stack(**given).last_hidden_state[real])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_rate_of_dropout_acts_in_its_own_places(family):
    """A rate of 1 leaves nothing to chance. The others are 0."""
    fields = vars(draw(family, 0)[0].config)
    rates = [x for x in fields if re.search("dropout|pdrop", x) and not HEADS.search(x)]
    assert rates
    for rate in rates:
        model, inputs = draw(family, 0, **dict.fromkeys(rates, 0.0) | {rate: 1.0})
        for stack, given in stack_calls(model, inputs):
            with torch.no_grad():
                close(run(stack.train(), given), stack(**given).last_hidden_state)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("bert", "hidden_act", "mish"),
        ("bert", "is_decoder", True),
        ("roberta", "is_causal", True),
        ("modernbert", "hidden_activation", "relu"),
        ("t5", "relative_attention_num_buckets", 64),
        ("llama", "is_causal", False),
        ("llama", "per_layer_config", {0: {"intermediate_size": 8}}),
        ("llama", "rope_parameters", {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}),
        ("gemma3_text", "attn_logit_softcapping", 30.0),
        ("gpt2", "add_cross_attention", True),
        ("bart", "encoder_layerdrop", 0.5),
    ],
)
def test_an_unknown_value_is_refused_by_name(family, field, value):
    stack = next(filter(part_for, draw(family, 0)[0].train().modules()))
    setattr(stack.config, field, value)
    with pytest.raises(Unimplemented, match=field):
        part_for(stack).borrow(stack)


def test_a_field_counts_if_its_class_declares_it_and_it_is_set():
    class LaterConfig(transformers.BertConfig):
        twist: float = 0.0

    stack = draw("bert", 0, my_note="hello", num_labels=5)[0].bert
    stack.config = LaterConfig(**stack.config.to_dict())
    part_for(stack).borrow(stack)
    stack.config.twist = 0.5
    with pytest.raises(Unimplemented, match="twist"):
        part_for(stack).borrow(stack)


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_each_declared_field_is_known(part):
    folder, name = part.name.split(".")
    kind = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    assert {x.name for x in dataclasses.fields(kind.config_class)} <= part.known_fields


def test_other_modules_are_refused():
    stack = draw("t5", 0)[0].encoder
    assert part_for(type("T5Stack", (type(stack),), {})(stack.config)) is None
    with pytest.raises(Unimplemented, match="float16"):
        part_for(stack).borrow(copy.deepcopy(stack).half())
    attention = stack.block[1].layer[0].SelfAttention
    attention.q = torch.nn.Sequential(attention.q)
    with pytest.raises(Unimplemented, match=r"block\.1\.layer\.0\.SelfAttention\.q"):
        part_for(stack).borrow(stack)


@pytest.mark.parametrize("name", ["inputs", "positions", "types"])
@pytest.mark.parametrize("value", [-1, 1000])
@torch.no_grad()
def test_an_id_out_of_range(name, value):
    stack, ids = draw("bert", 0)[0].bert, torch.zeros(1, 4, dtype=torch.int64)
    with pytest.raises(IndexError, match="outside those that the model has"):
        part_for(stack).borrow(stack)(**{"inputs": ids} | {name: ids + value})


@pytest.mark.slow
def test_the_families_do_not_import_transformers():
    code = "import sys, fast_transformers._families; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
