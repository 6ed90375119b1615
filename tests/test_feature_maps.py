import copy
import math
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fast_transformers.attention import CausalLinearAttention, LinearAttention
from fast_transformers.feature_maps import (
    ActivationFunctionFeatureMap,
    Favor,
    GeneralizedRandomFeatures,
    RandomFourierFeatures,
    SmoothedRandomFourierFeatures,
    elu_feature_map,
)
from fast_transformers.feature_maps.base import is_plain_elu
from fast_transformers.feature_maps.fourier_features import orthogonal_random_matrix_
from fast_transformers.masking import LengthMask

RANDOM = [RandomFourierFeatures, SmoothedRandomFourierFeatures, Favor, GeneralizedRandomFeatures]


def drawn(feature_map):
    feature_map.new_feature_map("cpu")
    return feature_map


def changes(feature_map, calls):
    """Whether each of so many calls gave a different omega."""
    omegas = [feature_map.omega.clone()] + [drawn(feature_map).omega.clone() for _ in range(calls)]
    return [not torch.equal(omegas[call], omegas[call + 1]) for call in range(calls)]


def test_elu_and_its_gradient():
    x = torch.tensor([-3.0, 0.0, 2.0, 200.0], requires_grad=True)
    actual, expected = elu_feature_map(4)(x), torch.nn.functional.elu(x) + 1
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def test_elu_does_not_cancel_in_bfloat16():
    y = elu_feature_map(1)(torch.tensor([-7.0], dtype=torch.bfloat16))
    assert y.item() == pytest.approx(math.exp(-7), rel=2**-8)


def test_only_the_untouched_elu_may_be_fused():
    class Subclass(ActivationFunctionFeatureMap):
        pass

    plain = pickle.loads(pickle.dumps(elu_feature_map))(4)
    assert is_plain_elu(pickle.loads(pickle.dumps(plain)))
    assert not is_plain_elu(Subclass(4, plain.activation_function))
    assert not is_plain_elu(ActivationFunctionFeatureMap(4, torch.relu))
    with plain.register_forward_hook(print):
        assert not is_plain_elu(plain)
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert not is_plain_elu(plain)
    plain.forward_keys = torch.relu
    assert not is_plain_elu(plain)


@pytest.mark.parametrize(
    ("kind", "n_dims", "columns", "features"),
    [
        (RandomFourierFeatures, None, 2, 4),
        (RandomFourierFeatures, 7, 3, 6),
        (SmoothedRandomFourierFeatures, 8, 3, 7),
        (Favor, 10, 5, 10),
        (GeneralizedRandomFeatures, 5, 5, 5),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_shapes_and_dtypes(kind, n_dims, columns, features, dtype):
    feature_map = drawn(kind.factory(n_dims=n_dims)(4).to(dtype))
    y = feature_map(torch.ones(2, 3, 1, 4, dtype=dtype))
    assert (y.shape, y.dtype) == ((2, 3, 1, features), dtype)
    state = {key: (x.shape, x.dtype) for key, x in feature_map.state_dict().items()}
    assert state == {"omega": ((4, columns), dtype)}


@pytest.mark.parametrize("orthogonal", [False, True])
def test_dot_products_estimate_their_kernels(orthogonal):
    x, y = torch.tensor([[0.75, 0, 0, 0], [0.25, 0.5, -0.5, 0]])
    gaussian = math.exp(-(x - y).square().sum() / 2)
    options = {"n_dims": 60000, "softmax_temp": 1.0, "orthogonal": orthogonal}
    for feature_map, other, kernel in [
        (RandomFourierFeatures(4, **options), y, gaussian),
        (SmoothedRandomFourierFeatures(4, smoothing=0.5, **options), y, gaussian + 0.25),
        (Favor(4, **options), x, 1.755),
        (Favor(4, **options), y, math.exp(x @ y)),
    ]:
        drawn(feature_map)
        assert (feature_map(x) @ feature_map(other)).item() == pytest.approx(kernel, rel=0.04)


def test_generalized_features_apply_the_kernel_function():
    feature_map, x = drawn(GeneralizedRandomFeatures(4, 6, 4.0, kernel_fn=abs)), torch.randn(3, 4)
    torch.testing.assert_close(feature_map(x), abs(2 * x @ feature_map.omega))


def test_orthogonal_blocks_are_unbiased():
    w = torch.empty(4, 8002)
    orthogonal_random_matrix_(w)
    blocks = w[:, :8000].unflatten(1, (-1, 4)).transpose(0, 1)
    assert (blocks.mT @ blocks).triu(1).abs().max() < 1e-4
    assert blocks.mean(0).abs().max() < 0.1
    assert (blocks.std(0) - 1).abs().max() < 0.1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("seed", [None, 3])
def test_redraw_schedule(training, seed):
    assert changes(Favor(4, seed=seed).train(training), 3) == [True] * 3
    assert changes(Favor(4, redraw=3, seed=seed).train(training), 6) == [True, False, False] * 2


@pytest.mark.parametrize("kind", RANDOM)
def test_deterministic_eval_draws_once_and_does_not_count(kind):
    feature_map = kind(4, redraw=2).eval()
    feature_map.deterministic_eval = True
    assert changes(feature_map, 3) == [True, False, False]
    assert changes(feature_map.train(), 3) == [True, False, True]


def test_a_shared_omega_stays_shared_in_deterministic_eval():
    first, second = (Favor(4, deterministic_eval=True).eval() for _ in range(2))
    second.omega = first.omega
    omega = drawn(first).omega.clone()
    assert omega.any() and torch.equal(drawn(second).omega, omega)


@pytest.mark.parametrize("seed", [None, 3])
def test_loading_counts_as_a_draw_unless_it_is_empty(seed):
    saved = drawn(Favor(4)).state_dict()
    for state, redraw, expected in [
        (saved, 3, [False, False, True]),
        (saved, 1, [True] * 3),
        (Favor(4).state_dict(), 3, [True, False, False]),
    ]:
        feature_map = Favor(4, redraw=redraw, seed=seed)
        feature_map.load_state_dict(state)
        assert changes(feature_map, 3) == expected


def test_a_draw_in_inference_mode_can_be_loaded_over():
    state, feature_map = drawn(Favor(4)).state_dict(), Favor(4)
    with torch.inference_mode():
        drawn(feature_map)
    feature_map.load_state_dict(state)
    assert torch.equal(feature_map.omega, state["omega"])


@pytest.mark.parametrize("redraw", [1, 3])
def test_a_seed_keeps_ranks_equal_though_one_validates_alone(redraw):
    ranks = [Favor(4, redraw=redraw, seed=7) for _ in range(2)]
    for step in range(5):
        for rank, feature_map in enumerate(ranks):
            torch.manual_seed(10 * step + rank)
            drawn(feature_map.train())
        assert torch.equal(ranks[0].omega, ranks[1].omega)
        drawn(ranks[0].eval())
    assert not torch.equal(drawn(Favor(4, seed=7)).omega, drawn(Favor(4, seed=8)).omega)


@pytest.mark.parametrize("options", [{}, {"redraw": 2}, {"redraw": 3}, {"seed": 1}])
def test_checkpointing_changes_no_gradient(options):
    plain = LinearAttention(4, Favor.factory(**options))
    recomputed, x = copy.deepcopy(plain), torch.randn(1, 5, 1, 4, requires_grad=True)
    for step in range(4):
        torch.manual_seed(step)
        expected = torch.autograd.grad(plain(x, x, x).sum(), x)
        torch.manual_seed(step)
        y = checkpoint(recomputed, x, x, x, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_two_forwards_share_one_backward():
    feature_map, x = Favor(4), torch.randn(3, 4, requires_grad=True)
    torch.manual_seed(1)
    apart = sum(torch.autograd.grad(drawn(feature_map)(x).sum(), x)[0] for _ in range(2))
    torch.manual_seed(1)
    sum(drawn(feature_map)(x).sum() for _ in range(2)).backward()
    torch.testing.assert_close(x.grad, apart)


@pytest.mark.parametrize("deterministic_eval", [False, True])
def test_compiles_whole(deterministic_eval):
    attention = LinearAttention(4, Favor.factory(deterministic_eval=deterministic_eval)).eval()
    eager, x = copy.deepcopy(attention), torch.randn(1, 5, 1, 4)
    outputs = []
    for model in torch.compile(attention, fullgraph=True, backend="eager"), eager:
        torch.manual_seed(1)
        outputs.append([model(x, x, x) for _ in range(2)])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("kind", [LinearAttention, CausalLinearAttention])
@pytest.mark.parametrize("gain", [1, 2, 3])
def test_stabilized_weights_sum_to_one(kind, gain):
    q, k = gain * torch.randn(2, 1, 32, 2, 64)
    y = kind(64, Favor.factory(n_dims=128, stabilize=True))(q, k, torch.ones(1, 32, 2, 1))
    torch.testing.assert_close(y, torch.ones_like(y), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", [LinearAttention, CausalLinearAttention])
def test_stabilizing_lets_no_position_affect_another(kind):
    attention = kind(4, Favor.factory(stabilize=True, deterministic_eval=True)).eval()
    lengths = LengthMask([5], 6) if kind is LinearAttention else None
    q, k, v = torch.randn(3, 1, 6, 2, 4)
    before = attention(q, k, v, key_lengths=lengths)
    q[:, -1] = k[:, -1] = 4
    torch.testing.assert_close(attention(q, k, v, key_lengths=lengths)[:, :5], before[:, :5])


def test_stabilizing_changes_only_features_that_would_overflow():
    plain = drawn(Favor(256, softmax_temp=1.0))
    stable = copy.deepcopy(plain)
    stable.stabilize = True
    ordinary, aligned = torch.randn(3, 256) / 8, plain.omega[:, 0]
    assert torch.equal(stable(ordinary), plain(ordinary))
    assert plain(aligned).isinf().any() and stable(aligned).isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("redraw", 0), ("n_dims", 1), ("softmax_temp", -1)])
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Favor(4, **{name: value})


def test_a_wrong_width_is_explained():
    with pytest.raises(ValueError, match=r"6 wide.*query_dimensions=4"):
        Favor(4)(torch.ones(6))
