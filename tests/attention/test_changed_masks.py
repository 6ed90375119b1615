"""Masks whose matrices a program has overridden, assigned or edited."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from model_helpers import WIDTH, decoder, encoder
from torch.testing import assert_close

from fast_transformers.attention import CausalLinearAttention, FullAttention, LinearAttention
from fast_transformers.masking import BaseMask, FullMask, LengthMask, TriangularCausalMask

SIZE = 5
TRIANGLE = torch.ones(SIZE, SIZE, dtype=torch.bool).tril()
SLOPE = -0.5 * (torch.arange(SIZE)[:, None] - torch.arange(SIZE)).abs()
FLOATS = ["additive_matrix", "additive_matrix_finite", "float_matrix"]
KINDS = {
    "all": (FullMask, SIZE),
    "pattern": (FullMask, TRIANGLE.T),
    "lengths": (LengthMask, [5, 2, 3, 4, 2]),
    "causal": (TriangularCausalMask, SIZE),
}
every_kind = pytest.mark.parametrize(("kind", "argument"), KINDS.values(), ids=KINDS)


def plain(q, k, v, bias):
    scores = torch.einsum("nlhe,nshe->nhls", q, k) / 2 + bias
    return torch.einsum("nhls,nshd->nlhd", scores.softmax(3), v)


def assert_applies(mask, bias, batch=2):
    q, k, v = torch.randn(3, batch, SIZE, 2, 4)
    assert_close(FullAttention().eval()(q, k, v, mask), plain(q, k, v, bias))


def sloped(name, matrix):
    return matrix * SLOPE.exp() if name == "float_matrix" else matrix + SLOPE


@every_kind
@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("how", ["override", "assign", "private", "data", "foreign", "pickled"])
def test_a_bias_is_applied(kind, argument, name, how):
    mask, stock = kind(argument), kind(argument)
    changed = sloped(name, getattr(kind(argument), name))
    assert_applies(mask, stock.additive_matrix)
    if how == "override":
        matrix = property(lambda self: sloped(name, getattr(super(type(self), self), name)))
        mask = type("Sloped", (kind,), {name: matrix})(argument)
    elif how == "foreign":
        mask = SimpleNamespace(**{name: changed})
    elif how in ("assign", "private"):
        setattr(mask, name if how == "assign" else "_" + name, changed)
    else:
        handle = getattr(mask, name)
        assert_applies(mask, stock.additive_matrix)
        handle.data.copy_(changed)
        mask = pickle.loads(pickle.dumps(mask)) if how == "pickled" else mask
    assert_applies(mask, stock.additive_matrix + SLOPE)


@every_kind
@pytest.mark.parametrize("how", ["assign", "edit", "lengths"])
def test_everything_follows_a_new_pattern(kind, argument, how):
    mask = kind(torch.ones_like(TRIANGLE) if argument is KINDS["pattern"][1] else argument)
    mask.lengths.data.fill_(SIZE)
    assert mask.all_ones and not mask.lower_triangular
    for name in FLOATS:
        getattr(mask, name)
    if how == "assign":
        mask.bool_matrix = TRIANGLE.clone()
    elif how == "edit":
        mask.bool_matrix.data.copy_(TRIANGLE)
    else:
        mask.lengths.data.copy_(TRIANGLE.sum(1))
    assert mask.lower_triangular and not mask.all_ones
    assert_applies(mask, TRIANGLE.float().log())
    assert mask.lengths.tolist() == [1, 2, 3, 4, 5]
    if how != "lengths":
        assert_close(mask.additive_matrix, TRIANGLE.float().log())


def test_a_bias_outlasts_an_edit_of_the_pattern():
    mask = FullMask(SIZE)
    mask.additive_matrix += SLOPE
    assert not mask.all_ones
    mask._mask = TRIANGLE
    assert mask.bool_matrix is TRIANGLE
    assert_applies(mask, SLOPE + TRIANGLE.float().log())
    assert_close(mask.additive_matrix, SLOPE + TRIANGLE.float().log())


def test_a_matrix_can_open_a_key():
    mask = TriangularCausalMask(SIZE)
    mask.additive_matrix[:2, :2] = 0
    assert_applies(mask, mask.additive_matrix)
    with pytest.raises(ValueError, match="lower triangular"):
        CausalLinearAttention(4)(*torch.randn(3, 1, SIZE, 1, 4), mask)


def test_matrices_that_agree_count_once_and_others_are_refused():
    mask = TriangularCausalMask(SIZE)
    for name in FLOATS:
        setattr(mask, name, sloped(name, getattr(mask, name)))
    assert_applies(mask, mask.additive_matrix)
    mask.additive_matrix_finite.mul_(2)
    with pytest.raises(ValueError, match=r"attn_mask.*disagree"):
        assert_applies(mask, 0)
    mask = FullMask(SIZE)
    mask.additive_matrix, mask.bool_matrix = SLOPE, TRIANGLE
    with pytest.raises(ValueError, match="bool_matrix blocks"):
        assert_applies(mask, 0)
    with pytest.raises(ValueError, match="lengths contradict"):
        assert_applies(SimpleNamespace(bool_matrix=TRIANGLE, lengths=torch.ones(SIZE)), 0)


def test_a_3d_bias_on_a_2d_mask_is_per_head():
    mask = FullMask(SIZE)
    mask.additive_matrix = torch.stack([SLOPE, 3 * SLOPE])
    assert_applies(mask, mask.additive_matrix, batch=3)
    with pytest.raises(ValueError, match="per sample or per head"):
        assert_applies(mask, 0, batch=2)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_bias_added_in_place_gets_its_gradient(start):
    q, k, v = torch.randn(3, 2, SIZE, 2, 4)
    bias, mask = (start * SLOPE).requires_grad_(), TriangularCausalMask(SIZE)
    mask.additive_matrix.add_(bias)
    ours = FullAttention().eval()(q, k, v, mask)
    mask.additive_matrix.data.zero_()  # The backward pass must not see this.
    outputs = ours, plain(q, k, v, bias + TRIANGLE.float().log())
    assert_close(*(torch.autograd.grad(y.square().sum(), bias)[0] for y in outputs))


@pytest.mark.parametrize("causal", [False, True])
def test_linear_types_weight_keys_by_float_matrix(causal):
    q, k, v = torch.randn(3, 2, SIZE, 2, 4)
    lengths = LengthMask([5, 3])
    lengths.float_matrix.mul_(torch.rand(2, SIZE))
    features = [torch.nn.functional.elu(x) + 1 for x in (q, k)]
    w = torch.einsum("nlhe,nshe,ns->nhls", *features, lengths.float_matrix)
    w = w.tril() if causal else w
    w = w / (w.sum(3, keepdim=True) + 1e-6)
    attention = (CausalLinearAttention if causal else LinearAttention)(4)
    assert_close(attention(q, k, v, None, lengths, lengths), torch.einsum("nhls,nshd->nlhd", w, v))
    assert_close(attention.attention_weights(q, k, None, lengths), w)


def test_a_mask_that_was_only_read_keeps_the_causal_path(monkeypatch):
    mask, calls = TriangularCausalMask(SIZE), []
    for name in [*FLOATS, "lengths"]:
        getattr(mask, name)
    monkeypatch.setattr(
        "fast_transformers.functional.softmax_attention", lambda *_, **kw: calls.append(kw)
    )
    FullAttention()(*torch.randn(3, 1, SIZE, 1, 4), mask)
    assert calls[0]["causal"] and calls[0]["mask"] is None


def test_a_layer_may_write_into_the_missing_mask():
    def add_slope(_, args, kwargs):
        kwargs["attn_mask"].additive_matrix.add_(SLOPE)

    x = torch.randn(2, SIZE, WIDTH)
    model, causal = encoder(n_layers=1), encoder("causal-linear")
    expected = model(x, SLOPE)
    for stack in model, causal:
        stack.layers[0].attention.register_forward_pre_hook(add_slope, with_kwargs=True)
    assert_close(model(x), expected)
    with pytest.raises(ValueError, match="CausalLinearAttention"):
        causal(x)


def test_subclasses_that_set_private_attributes():
    class Dense(FullMask):
        def __init__(self):
            self._mask = TRIANGLE

    class Rows(LengthMask):
        def __init__(self):
            self._lengths, self._max_len = TRIANGLE.sum(1), torch.tensor(SIZE)
            self._bool_matrix, self._device, self._all_ones = None, "cpu", False

    class Caching(BaseMask):
        bool_matrix = TRIANGLE

        @property
        def additive_matrix(self):
            if not hasattr(self, "_additive_matrix"):
                self._additive_matrix = self.float_matrix.log()
            return self._additive_matrix

    for mask in Dense(), Rows(), Caching():
        assert mask.shape == (SIZE, SIZE) and mask.lower_triangular
        assert_applies(copy.deepcopy(mask), TRIANGLE.float().log())


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (FullMask, {"_mask": TRIANGLE, "_all_ones": False, "_lengths": TRIANGLE.sum(1)}),
        (FullMask, {"bool_matrix": TRIANGLE, "shape": TRIANGLE.shape, "all_ones": False}),
        (LengthMask, {"_lengths": TRIANGLE.sum(1), "_max_len": SIZE, "_bool_matrix": TRIANGLE}),
        (TriangularCausalMask, {"lengths": TRIANGLE.sum(1), "shape": TRIANGLE.shape}),
    ],
)
@pytest.mark.parametrize("name", ["additive_matrix", "_additive_matrix"])
def test_pickles_with_other_attributes(kind, state, name):
    mask, bias = kind.__new__(kind), SLOPE + TRIANGLE.float().log()
    mask.__setstate__(copy.deepcopy({**state, name: bias}))
    assert mask.lower_triangular and mask.lengths.tolist() == [1, 2, 3, 4, 5]
    assert_applies(mask, bias)


def test_compiled_graphs_apply_and_refuse_biases():
    q, k, v = torch.randn(3, 2, SIZE, 2, 4)
    full, causal = FullAttention().eval(), CausalLinearAttention(4)
    ours = [torch.compile(f, fullgraph=True, backend="aot_eager") for f in (full, causal)]
    mask = TriangularCausalMask(SIZE)
    handle = mask.additive_matrix
    assert_close(ours[1](q, k, v, mask), causal(q, k, v))
    handle.data.add_(SLOPE)
    assert_close(ours[0](q, k, v, mask), plain(q, k, v, handle))
    assert_close(ours[0](q, k, v, SLOPE), plain(q, k, v, SLOPE))
    with pytest.raises(RuntimeError, match="bias"):
        ours[1](q, k, v, mask)


@pytest.mark.parametrize("name", ["x_mask", "x_length_mask", "memory_mask", "memory_length_mask"])
def test_a_decoder_names_the_mask_at_fault(name):
    with pytest.raises(ValueError, match=rf"^{name} is \(7, 7\)"):
        decoder()(torch.randn(2, 3, WIDTH), torch.randn(2, 4, WIDTH), **{name: torch.eye(7) > 0})


def test_stacks_and_attentions_name_their_own_arguments():
    x, q = torch.randn(2, 3, WIDTH), torch.randn(2, 3, 2, 4)
    with pytest.raises(ValueError, match=r"^length_mask is \(7, 7\)"):
        encoder()(x, length_mask=torch.eye(7) > 0)
    with pytest.raises(ValueError, match=r"^memory is 5 wide"):
        decoder()(x, x[..., :5])
    with pytest.raises(ValueError, match=r"^values is \(2, 2, 2, 4\)"):
        FullAttention()(q, q, q[:, :2])
    with pytest.raises(TypeError, match="queries, keys and values"):
        LinearAttention(4)(q, q.double(), q)


def test_a_decoder_takes_float_masks():
    model, x = decoder().double(), torch.randn(1, 3, WIDTH, dtype=torch.float64)
    own, cross = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda a, b: model(x, x, a, None, b), (own, cross))
