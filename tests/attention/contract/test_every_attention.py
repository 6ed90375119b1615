"""What holds for every registered attention. Registering a type puts it under these tests.

Randomised types are held to the same standard: each call starts from the same seed.
"""

import copy
import pickle
import warnings

import pytest
import torch
from attention.contract.subjects import (
    HEADS,
    LENGTH,
    SUBJECTS,
    WIDTH,
    draw,
    over,
    refuses,
    with_gradients,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fast_transformers import use_backend
from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.masking import FullMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")

# Where padding itself, though never its contents, changes the result: the options that stop it.
WHEREVER_PADDED = {
    # Padded positions are sorted into the chunks too, and move their edges.
    "reformer": {"chunk_size": LENGTH},
}
HOWEVER_PADDED = {
    **WHEREVER_PADDED,
    # One random number is drawn per position, so a longer batch starts from other centroids.
    "clustered": {"clusters": 1},
    "improved-clustered": {"clusters": 1},
    "causal-improved-clustered": {"clusters": 1},
}
# Later tokens help to choose which earlier keys a query sees. That is part of these algorithms.
LEAKY = {"reformer", "causal-improved-clustered"}


every_subject = over(SUBJECTS)
every_causal_subject = over([subject for subject in SUBJECTS if subject.causal])


def results(subject, attention, tensors, real=None, **keywords):
    """The output, then all gradients."""
    return with_gradients(lambda x: subject.run(attention, x, real, **keywords), attention, tensors)


def padded():
    """Bool (3, LENGTH): padding on the right, on the left, and in between."""
    positions = torch.arange(LENGTH)
    return torch.stack([positions < 6, positions >= 4, positions % 3 != 1])


def assert_finite(tensors):
    assert all(x.isfinite().all() for x in tensors)


def test_every_registered_type_is_a_subject():
    assert {subject.name for subject in SUBJECTS} == set(AttentionRegistry.keys)


@every_subject
@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_padding_contents_do_not_matter(subject, filler, backend):
    attention, real, clean = subject.build(), padded(), draw(3)
    dirty = [x.clone() for x in clean]
    dirty[0][~real] = 7.0  # A padded query is computed like any other, so it stays a number.
    for x in dirty[1:]:
        x[~real] = filler

    def real_rows(tensors):
        return with_gradients(lambda x: subject.run(attention, x, real)[real], attention, tensors)

    expected = real_rows(clean)
    assert_close(real_rows(dirty), expected)
    assert not any(gradient[~real].any() for gradient in expected[1:5])
    dirty[0][~real] = filler
    assert_close(subject.run(attention, dirty, real)[real], expected[0])


@every_subject
def test_left_padding_equals_right_padding(subject, backend):
    attention, tensors = subject.build(**WHEREVER_PADDED.get(subject.name, {})), draw(1)
    right = subject.run(attention, tensors, [9])
    if subject.name == "aft-full":  # Its bias belongs to absolute positions, so that moves along.
        attention.load_state_dict({key: x.roll(4, 0) for key, x in attention.state_dict().items()})
    left = subject.run(attention, [x.roll(4, 1) for x in tensors], torch.arange(LENGTH)[None] >= 4)
    assert_close(left[:, 4:], right[:, :9])


@every_subject
def test_a_padded_sequence_equals_the_bare_one(subject, backend):
    attention, tensors = subject.build(**HOWEVER_PADDED.get(subject.name, {})), draw(1)
    bare = subject.run(attention, [x[:, :9] for x in tensors])
    assert_close(subject.run(attention, tensors, [9])[:, :9], bare)


@every_subject
def test_a_sample_without_keys_gives_zeros(subject, backend):
    y, *gradients = results(subject, subject.build(), draw(), [LENGTH, 0])
    assert y[0].any()
    assert not any(x[1].any() for x in (y, *gradients[:4]))
    assert_finite(gradients)


@every_causal_subject
def test_queries_before_the_first_key_give_zeros(subject, backend):
    y, *gradients = results(subject, subject.build(), draw(3), padded())
    assert not y[1, :4].any()
    assert_finite([y, *gradients])


def without_row_two():
    return FullMask((torch.arange(LENGTH) != 2)[:, None].expand(-1, LENGTH))


@over([one for one in SUBJECTS if not one.causal and not refuses(one, without_row_two())])
def test_a_wholly_masked_row_gives_zeros(subject, backend):
    y, *gradients = results(subject, subject.build(), draw(), attn_mask=without_row_two())
    assert y[:, 1].all()
    assert not y[:, 2].any()
    assert_finite(gradients)


@every_subject
def test_samples_do_not_affect_each_other(subject, backend):
    attention, tensors, real = subject.build(), draw(3), padded()
    real[0, 2:] = False  # Shorter than topk, and than the number of clusters.
    together = subject.run(attention, tensors, real)
    for sample in range(3):
        alone = subject.run(attention, [x[sample, None] for x in tensors], real[sample, None])
        assert_close(alone[0], together[sample])


@every_subject
def test_empty_single_and_odd_sizes(subject, backend):
    attention = subject.build()
    for batch, length in ((2, 0), (0, 5), (1, 1), (2, 3), (1, 67)):
        tensors = draw(batch, length)
        for real in (None, [length] * batch):
            y, *gradients = results(subject, attention, tensors, real)
            assert (y.shape, y.is_contiguous()) == ((batch, length, HEADS, WIDTH), True)
            assert_finite([y, *gradients])
            assert y.any() == (y.numel() > 0)


@every_subject
def test_float32_agrees_with_float64(subject, backend):
    """The kernels take no float64, so this is what carries gradcheck's verdict over to them."""
    attention, tensors = subject.build(), draw(3)
    single = results(subject, attention, tensors, padded())
    with use_backend("portable"):
        double = results(subject, attention.double(), [x.double() for x in tensors], padded())
    assert {x.dtype for x in double} == {torch.float64}
    assert_close(single, [x.float() for x in double])


@every_subject
@pytest.mark.sampled(3)
def test_gradcheck(subject):
    attention = subject.build(attention_dropout=0.2).double().train()
    tensors = [x.requires_grad_() for x in draw(2, 7, torch.float64)]
    # gradcheck nudges its inputs in place, so the module sees the change to its parameters.
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(
            lambda *leaves: subject.run(attention, leaves[:4], [7, 5]),
            (*tensors, *attention.parameters()),
            fast_mode=True,
        )


@every_subject
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.sampled(3)
def test_half_precision(subject, dtype, autocast, backend):
    # Both runs start from the same rounded numbers, or they would choose different keys.
    attention, tensors = (
        subject.build().to(dtype).float(),
        [x.float() for x in draw(3, dtype=dtype)],
    )
    expected = results(subject, attention, tensors, padded())
    if not autocast:
        attention, tensors = attention.to(dtype), [x.to(dtype) for x in tensors]

    def run(tensors):
        with torch.autocast("cpu", dtype, enabled=autocast):
            return subject.run(attention, tensors, padded())

    found = with_gradients(run, attention, tensors)
    assert found[0].dtype == dtype
    for got, want in zip(found, expected, strict=True):
        tolerance = 4 * torch.finfo(dtype).eps * want.abs().max().item()
        assert_close(got.float(), want, rtol=0, atol=tolerance)


@every_subject
def test_seeded_training_repeats_also_under_checkpointing(subject, backend):
    attention, tensors, real = subject.build(attention_dropout=0.3).train(), draw(3), padded()
    expected = results(subject, attention, tensors, real)
    assert_close(results(subject, attention, tensors, real), expected, rtol=0, atol=0)

    def unseeded(*tensors):
        return subject.run(attention, tensors, real, seed=None)

    torch.manual_seed(1)
    checkpointed = with_gradients(
        lambda tensors: checkpoint(unseeded, *tensors, use_reentrant=False), attention, tensors
    )
    assert_close(checkpointed, expected, rtol=0, atol=0)


@every_subject
def test_pickle_and_deepcopy(subject, backend):
    attention, tensors = subject.build(), draw()
    expected = subject.run(attention, tensors)
    for clone in (pickle.loads(pickle.dumps(attention)), copy.deepcopy(attention)):
        assert torch.equal(subject.run(clone, tensors), expected)


@every_causal_subject
def test_causality(subject, backend):
    attention, tensors, other = subject.build(), draw(), draw()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = subject.run(attention, tensors)
    leaky = subject.name in LEAKY
    assert any("not strictly causal" in str(one.message) for one in caught) == leaky
    for cut in (1, 6, LENGTH - 1):
        changed = [
            torch.cat([x[:, :cut], 3 * y[:, cut:]], 1) for x, y in zip(tensors, other, strict=True)
        ]
        if leaky:  # Even these give no weight to a future value.
            changed = [*tensors[:2], changed[2], tensors[3]]
        y = subject.run(attention, changed)
        assert_close(y[:, :cut], expected[:, :cut])
    assert not torch.allclose(subject.run(attention, other), expected)
