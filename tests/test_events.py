import copy
import pickle

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder, steps
from torch.testing import assert_close

from fast_transformers.attention import FullAttention
from fast_transformers.events import (
    AttentionEvent,
    Event,
    EventDispatcher,
    IntermediateOutput,
    QKVEvent,
)
from fast_transformers.events.filters import event_class, from_layer, layer_name_contains
from fast_transformers.masking import LengthMask
from fast_transformers.utils import to_recurrent


@pytest.fixture
def dispatcher():
    yield EventDispatcher.get()
    EventDispatcher.get().clear()


def record(dispatcher, event_filter=Event):
    events = []
    dispatcher.listen(event_filter, lambda event: events.append(event))
    return events


def test_get_gives_one_dispatcher_per_key():
    own = EventDispatcher()
    assert EventDispatcher.get("a") is EventDispatcher.get("a") is not EventDispatcher.get()
    assert EventDispatcher.get(own) is own


def test_handlers_run_in_order_and_may_remove_themselves(dispatcher):
    calls = []

    def once(event):
        calls.append("once")
        dispatcher.remove(once)

    dispatcher.listen(Event, once)
    dispatcher.listen(Event, lambda event: calls.append("always"))
    dispatcher.dispatch(Event(None))
    dispatcher.dispatch(Event(None))
    dispatcher.remove(once)
    assert calls == ["once", "always", "always"]


def test_listening_again_replaces_the_filter(dispatcher):
    events = []
    dispatcher.listen(Event, events.append)
    dispatcher.listen(lambda event: event.source == 2, events.append)
    dispatcher.dispatch(Event(1))
    dispatcher.dispatch(Event(2))
    assert [event.source for event in events] == [2]


def test_order_and_sources_in_a_decoder(dispatcher):
    model, events = decoder(n_layers=1), record(dispatcher)
    y = model(torch.randn(2, 3, WIDTH), torch.randn(2, 5, WIDTH))
    own, cross = model.layers[0].self_attention, model.layers[0].cross_attention
    assert [(type(event), event.source) for event in events] == [
        (QKVEvent, own),
        (AttentionEvent, own.inner_attention),
        (QKVEvent, cross),
        (AttentionEvent, cross.inner_attention),
        (IntermediateOutput, model),
    ]
    assert events[2].keys.shape == (2, 5, 4, 6) and events[3].attention_matrix.shape == (2, 4, 3, 5)
    assert_close(model.norm(events[4].x), y)
    assert torch.autograd.grad(y[0, 0, 0], events[1].attention_matrix)[0].any()


def test_events_of_a_recurrent_step(dispatcher):
    model, events = to_recurrent(decoder(n_layers=1)), record(dispatcher)
    steps(model, torch.randn(2, 3, WIDTH), torch.randn(2, 5, WIDTH))
    assert [type(event) for event in events] == [
        AttentionEvent,
        AttentionEvent,
        IntermediateOutput,
    ] * 3
    assert [event.attention_matrix.shape for event in events[6:8]] == [(2, 4, 3), (2, 5, 4)]
    assert_close(events[7].attention_matrix.sum(1), torch.ones(2, 4))


@pytest.mark.parametrize("name", ["local", "linear", "delta"])
def test_other_types_emit_no_attention_matrix(dispatcher, name):
    events = record(dispatcher)
    encoder(name, n_layers=1)(torch.randn(1, 3, WIDTH))
    assert [type(event) for event in events] == [QKVEvent, IntermediateOutput]


def test_the_matrix_is_the_one_applied_after_dropout(dispatcher):
    (q, k, v), events = torch.randn(3, 1, 6, 2, 4), record(dispatcher)
    y = FullAttention(attention_dropout=0.5)(q, k, v)
    assert (events[0].attention_matrix == 0).any()
    assert_close(y, torch.einsum("nhls,nshd->nlhd", events[0].attention_matrix, v))


def test_listening_changes_no_result(dispatcher):
    model, x, lengths = encoder(n_kv_heads=2), torch.randn(3, 4, WIDTH), LengthMask([4, 2, 0])
    x[1, 2:] = torch.nan
    unheard = model(x, length_mask=lengths)
    record(dispatcher)
    assert_close(model(x, length_mask=lengths), unheard, equal_nan=True)


def test_no_matrix_is_made_unless_it_could_be_heard(dispatcher, monkeypatch):
    model, made = encoder(), []
    monkeypatch.setattr(AttentionEvent, "__init__", lambda event, source, _: made.append(source))
    record(dispatcher, QKVEvent)
    record(dispatcher, AttentionEvent & from_layer(model.layers[1].attention.inner_attention))
    model(torch.randn(1, 3, WIDTH))
    assert made == [model.layers[1].attention.inner_attention]


def test_filters(dispatcher):
    model = encoder()
    second = layer_name_contains(model, "layers.1")
    expected = [
        (second, 2),
        (~second, 4),
        (QKVEvent & second, 1),
        (second | IntermediateOutput, 4),
        ((lambda event: hasattr(event, "x")) | event_class(QKVEvent), 4),
        (from_layer(model), 2),
        (from_layer(model.layers[0]), 0),
        (layer_name_contains(encoder(), ""), 0),
    ]
    heard = [record(dispatcher, event_filter) for event_filter, _ in expected]
    model(torch.randn(1, 3, WIDTH))
    assert [len(events) for events in heard] == [count for _, count in expected]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_reports_to_the_same_dispatcher(dispatcher, duplicate):
    events = record(dispatcher)
    duplicate(encoder())(torch.randn(1, 3, WIDTH))
    assert len(events) == 6


def test_a_model_with_its_own_dispatcher(dispatcher):
    own = EventDispatcher()
    model = encoder("conditional-full:linear", event_dispatcher=own)
    private, public = record(own), record(dispatcher)
    model(torch.randn(1, 3, WIDTH))
    pickle.loads(pickle.dumps(model))(torch.randn(1, 3, WIDTH))
    assert (len(private), len(public)) == (6, 0)
