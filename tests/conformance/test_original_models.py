"""Whole models that Idiap's library saved with torch.save. See make_original_models.py."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from conformance import saved_models as saved
from torch.testing import assert_close

from fast_transformers.attention import AFTFullAttention, AFTSimpleAttention
from fast_transformers.events import QKVEvent
from fast_transformers.feature_maps import Favor
from fast_transformers.utils import to_recurrent

CASES = torch.load(Path(__file__).with_name("original_models.pt"), weights_only=True)
NO_TWIN = ("causal-improved-clustered", "conditional-full:causal-linear")
CAUSAL = [n for n, (_, kind, _) in CASES.items() if kind in ("causal encoder", "decoder")]
CLOSE = {"atol": 2e-4, "rtol": 0}

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")


def load(name):
    return saved.load(CASES[name][0])


@pytest.mark.parametrize("name", CASES)
def test_it_runs_copies_and_trains(name):
    model, (_, kind, expected) = load(name), CASES[name]
    real = torch.ones(2, saved.LENGTH, dtype=torch.bool)
    real[1, 2:] = kind != "padded encoder" or "local" not in name  # Its padding averages padding.
    for same in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        with torch.no_grad():
            assert_close(saved.run(same, kind)[real], expected[real], **CLOSE)
    assert_close(saved.run(model, kind)[real], expected[real], **CLOSE)
    saved.run(model.train(), kind).sin().sum().backward()
    assert all(w.grad.isfinite().all() for n, w in model.named_parameters() if "key" not in n)


@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in NO_TWIN])
def test_it_has_a_recurrent_twin(name):
    _, kind, expected = CASES[name]
    twin = to_recurrent(load(name))
    assert_close(saved.run(twin, f"recurrent {kind.split()[-1]}"), expected, **CLOSE)


def test_redraws_keep_their_place_in_the_schedule():
    model, (_, kind, expected) = load("Favor redraw"), CASES["Favor redraw"]
    kept = [torch.allclose(saved.run(model, kind), expected, **CLOSE) for _ in range(5)]
    assert kept == [True] * 4 + [False]


def test_a_wrapped_causal_type_needs_no_mask():
    model = load("conditional-full:causal-linear")
    assert_close(model(saved.X[:, :2])[:, :1], model(saved.X[:, :1]))


def test_listeners_come_along():
    saved.EVENTS.clear()
    load("listener")(saved.X)
    assert [QKVEvent] == saved.EVENTS


def reloaded(module, *without, **changes):
    loaded = object.__new__(type(module))
    loaded.__setstate__({k: v for k, v in vars(module).items() if k not in without} | changes)
    return loaded


def test_aft_keeps_the_arithmetic_that_it_was_trained_with():
    """The AFT types came after that library's last release, so the file has none."""
    sizes = "max_sequence_length", "aft_parameterization"
    full = reloaded(AFTFullAttention(8, 2), "aft_legacy", *sizes)
    assert (full.aft_legacy, full.max_sequence_length, full.aft_parameterization) == (True, 8, 2)
    assert reloaded(AFTSimpleAttention(), "aft_legacy").aft_legacy
    assert not copy.deepcopy(AFTSimpleAttention()).aft_legacy


def test_stabilized_features_warn_that_they_differ():
    with pytest.warns(UserWarning, match="outputs differ"):
        reloaded(Favor(4, stabilize=True), "_drawn", _calls=-1)
