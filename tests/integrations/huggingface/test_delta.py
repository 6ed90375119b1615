import copy
from unittest import mock

import pytest
from integrations.huggingface import tiny
from integrations.huggingface.tiny import assert_close, batch, build, generate

from fast_transformers._accelerate.huggingface import scans as delta
from fast_transformers.integrations.huggingface import use_native_delta


@pytest.fixture
def kernel():
    """Counts the calls of our delta rule."""
    with mock.patch.object(delta, "delta_attention", wraps=delta.delta_attention) as spy:
        yield spy


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_logits_gradients_and_generation_match(backend, kernel, family):
    model, inputs = build(family), batch("left", length=70)

    def results():
        tokens = [generate(model, inputs, num_beams=beams) for beams in (1, 2)]
        return model(**inputs).logits, tiny.gradients(model, inputs), tokens

    expected = results()
    with use_native_delta(model):
        assert_close(results(), expected)
    assert kernel.call_count == 5 + 5 + 1 + 1


def test_bfloat16_is_as_close_to_float32_as_the_reference():
    model, inputs = build("qwen3_5"), batch()
    exact = model(**inputs).logits
    theirs = model.bfloat16()(**inputs).logits
    with use_native_delta(model):
        assert (model(**inputs).logits - exact).norm() < 2 * (theirs - exact).norm()


def test_only_the_given_model_changes_and_only_until_removal(kernel):
    first, inputs = build("qwen3_5"), batch()
    second = copy.deepcopy(first)

    def uses_ours(model):
        kernel.reset_mock()
        model(**inputs)
        return kernel.called

    handle = use_native_delta(first)
    assert (uses_ours(first), uses_ours(second)) == (True, False)
    with use_native_delta(second):
        handle.remove()
        handle.remove()
        assert (uses_ours(first), uses_ours(second)) == (False, True)
    assert not uses_ours(second)


def test_a_model_without_delta_layers():
    with pytest.raises(ValueError, match="no gated DeltaNet"):
        use_native_delta(build("llama"))
