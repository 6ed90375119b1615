"""The papers' layers, against transformers' with the same weights, and against float64 loops."""

import copy

import pytest
import torch
from model_helpers import PAPER_TYPES, WIDTH, encoder, steps
from torch.nn.functional import conv1d, logsigmoid, pad, silu, softplus
from torch.testing import assert_close

from fast_transformers.builders import AttentionBuilder
from fast_transformers.utils import to_recurrent

LENGTH = 37


def layer_of(kind, **options):
    options = {"n_layers": 1, "model_dimensions": WIDTH} | options
    return encoder(kind, **options).layers[0].attention


def scrambled(module):
    """Ones and zeros in norms and skips would hide a weight that goes to the wrong place."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module.eval()


def load(layer, q, k, v, out, inner):
    projections = {"query": q, "key": k, "value": v, "out": out}
    weights = {f"{name}_projection.weight": x for name, x in projections.items()}
    layer.load_state_dict(weights | {f"inner_attention.{name}": x for name, x in inner.items()})


def assert_same_layer(ours, theirs):
    x, upstream = torch.randn(2, LENGTH, WIDTH, requires_grad=True), torch.randn(2, LENGTH, WIDTH)

    def results(layer, dtype):
        inputs = [x.to(dtype)] * (3 if layer is ours else 1)
        y = copy.deepcopy(layer).to(dtype)(*inputs).float()
        return torch.stack([y, *torch.autograd.grad(y, x, upstream)])

    expected = results(theirs, torch.float32)
    assert_close(results(ours, torch.float32), expected, atol=1e-4, rtol=1e-4)
    for half in torch.bfloat16, torch.float16:
        errors = [(results(one, half) - expected).abs().mean((1, 2, 3)) for one in (ours, theirs)]
        assert (errors[0] < 2 * errors[1]).all()
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in theirs.parameters())


@pytest.mark.parametrize("value_heads", [2, 6])
def test_gated_deltanet_is_the_layer_of_qwen3_5(value_heads):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    config = qwen.Qwen3_5TextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=2,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=6,
        linear_value_head_dim=5,
        rms_norm_eps=1e-3,
    )
    theirs = scrambled(qwen.Qwen3_5GatedDeltaNet(config, 0))
    ours = layer_of(
        "gated-deltanet",
        n_heads=2,
        n_value_heads=value_heads,
        value_dimensions=5 * value_heads // 2,
        bias=False,
        norm_eps=1e-3,
    )
    inner = {
        "convolution.weight": theirs.conv1d.weight[:, 0],
        "beta_projection.weight": theirs.in_proj_b.weight,
        "decay_projection.weight": theirs.in_proj_a.weight,
        "gate_projection.weight": theirs.in_proj_z.weight,
        "A_log": theirs.A_log,
        "dt_bias": theirs.dt_bias,
        "norm.weight": theirs.norm.weight,
    }
    qkv = theirs.in_proj_qkv.weight.split([12, 12, 5 * value_heads])
    load(ours, *qkv, theirs.out_proj.weight, inner)
    assert_same_layer(ours, theirs)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_mamba2_is_the_mixer_of_transformers(groups):
    mamba = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    config = mamba.Mamba2Config(
        hidden_size=WIDTH, num_heads=8, head_dim=4, state_size=6, n_groups=groups, chunk_size=16
    )
    theirs = scrambled(mamba.Mamba2Mixer(config, 0))
    ours = layer_of(
        "mamba2",
        n_heads=groups,
        n_value_heads=8,
        value_dimensions=32 // groups,
        bias=False,
        norm_eps=config.layer_norm_epsilon,
    )
    sizes = [32, 6 * groups, 6 * groups]
    gate, v, k, q, decay = theirs.in_proj.weight.split([32, *sizes, 8])
    inner = {
        "convolution.weight": torch.cat(theirs.conv1d.weight[:, 0].split(sizes)[::-1]),
        "convolution.bias": torch.cat(theirs.conv1d.bias.split(sizes)[::-1]),
        "decay_projection.weight": decay,
        "gate_projection.weight": gate,
        "A_log": theirs.A_log,
        "dt_bias": theirs.dt_bias,
        "D": theirs.D,
        "norm_weight": theirs.norm.weight,
    }
    load(ours, q, k, v, theirs.out_proj.weight, inner)
    assert_same_layer(ours, theirs)


def test_kda_is_the_layer_of_kimi_linear():
    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    config = kimi.KimiLinearConfig(hidden_size=WIDTH, linear_num_heads=4, linear_head_dim=6)
    theirs = kimi.KimiLinearDeltaAttention(config, 0)
    forget = theirs.forget_gate
    torch.nn.init.normal_(forget.A_log)
    torch.nn.init.normal_(forget.dt_bias, -2)
    scrambled(theirs)
    ours = layer_of("kda", value_dimensions=6, bias=False, norm_eps=config.rms_norm_eps)
    inner = {
        "convolution.weight": theirs.conv1d.weight[:, 0],
        "beta_projection.weight": theirs.b_proj.weight,
        "decay_down.weight": forget.f_a_proj.weight,
        "decay_up.weight": forget.f_b_proj.weight,
        "gate_down.weight": theirs.g_a_proj.weight,
        "gate_up.weight": theirs.g_b_proj.weight,
        "A_log": forget.A_log.flatten(),
        "dt_bias": forget.dt_bias,
        "norm.weight": theirs.o_norm.weight,
    }
    load(ours, *(getattr(theirs, f"{name}_proj").weight for name in "qkvo"), inner)
    assert_same_layer(ours, theirs)


def loop(kind, layer, x):
    """One sequence (L, WIDTH) through "kda" or "gla", a head and a token at a time."""
    inner = layer.inner_attention
    q, k, v = layer.query_projection(x), layer.key_projection(x), layer.value_projection(x)
    if inner.conv_size:
        joined, taps = torch.cat([q, k, v], 1).T, inner.convolution.weight[:, None]
        joined = silu(conv1d(pad(joined, (inner.conv_size - 1, 0)), taps, groups=len(taps))).T
        q, k, v = joined.split([q.shape[1], k.shape[1], v.shape[1]], 1)
    width, heads = inner.query_dimensions, inner.n_value_heads
    q, k = q.view(len(x), inner.n_kv_heads, -1, width), k.view(len(x), -1, width)
    v, logits = v.view(len(x), heads, -1), inner.decay_up(inner.decay_down(x))
    if kind == "kda":
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
        rates = inner.A_log.exp().repeat_interleave(width)
        log_decay = -rates * softplus(logits + inner.dt_bias)
        beta = inner.beta_projection(x).sigmoid()
        gate = inner.gate_up(inner.gate_down(x)).sigmoid()
    else:
        log_decay, gate = logsigmoid(logits) / 16, silu(inner.gate_projection(x))
    decay, outputs = log_decay.exp().view(len(x), heads, width, 1), []
    for h in range(heads):
        g, state, rows = h * inner.n_kv_heads // heads, x.new_zeros(width, v.shape[2]), []
        for t in range(len(x)):
            state = decay[t, h] * state
            written = beta[t, h] * (v[t, h] - k[t, g] @ state) if kind == "kda" else v[t, h]
            state = state + k[t, g].outer(written)
            rows.append(q[t, g] @ state / width**0.5)
        y = torch.stack(rows)
        outputs.append(y / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt() * inner.norm.weight)
    return layer.out_projection(torch.cat(outputs, 1).flatten(1) * gate)


@pytest.mark.parametrize("options", [{}, {"n_kv_heads": 1, "n_value_heads": 2, "conv_size": 3}])
@pytest.mark.parametrize("kind", ["kda", "gla"])
def test_a_float64_loop_gives_the_same(kind, options):
    layer = scrambled(layer_of(kind, **options)).double()
    x, upstream = torch.randn(2, 1, LENGTH, WIDTH, dtype=torch.float64)

    def results(y, x):
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream.to(y.dtype))

    expected = results(loop(kind, layer, x.requires_grad_()[0])[None], x)
    assert_close(results(layer(x, x, x), x), expected)
    layer, x = layer.float(), x.float()
    assert_close(results(layer(x, x, x), x), expected, atol=2e-4, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("kind", PAPER_TYPES)
def test_steps_with_shared_heads_equal_the_parallel_pass(kind):
    model, x = encoder(kind, n_kv_heads=2, n_value_heads=4), torch.randn(2, 7, WIDTH)
    with torch.no_grad():
        assert_close(steps(to_recurrent(model), x)[0], model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("conv_size", [0, 2])
@pytest.mark.parametrize("kind", PAPER_TYPES)
def test_nan_in_padding_reaches_no_weight_of_the_attention(kind, conv_size):
    attention = AttentionBuilder.from_kwargs(model_dimensions=8, n_heads=2, conv_size=conv_size)
    attention, real = attention.get(kind), torch.tensor([[False, True, True, False, True]])
    x = torch.randn(1, 5, 8).where(real[..., None], torch.nan)
    q = x.view(1, 5, 2, 4)
    y = attention(q, q, q, None, None, real, inputs=x)
    gradients = torch.autograd.grad(y[real].sum(), attention.parameters())
    assert all(tensor.isfinite().all() for tensor in (y, *gradients))


@pytest.mark.parametrize("kind", PAPER_TYPES)
def test_the_builders_bias_and_eps_reach_the_gates(kind):
    def biased(bias):
        names = layer_of(kind, bias=bias).inner_attention.state_dict()
        return {name for name in names if name.startswith(("gate", "beta")) and "bias" in name}

    assert biased(True)
    assert not biased(False) | biased("qkv")
    assert layer_of(kind, norm_eps=0.25).inner_attention.norm.eps == 0.25


@pytest.mark.parametrize("kind", ["gated-deltanet", "kda", "mamba2"])
def test_decays_start_in_the_papers_ranges(kind):
    inner = layer_of(kind, n_heads=64).inner_attention
    step, rate = softplus(inner.dt_bias), inner.A_log.exp()
    assert 0.00099 < step.min() < 0.003
    assert 0.03 < step.max() < 0.101
    assert 0 < rate.min() < 4
    assert 12 < rate.max() <= 16


@pytest.mark.parametrize(
    "option",
    [{"n_value_heads": n} for n in (0, 2, 6, 12)] + [{"conv_size": n} for n in (-1, 1.5)],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        layer_of("mamba2", **option)


def test_tensors_of_other_sizes_are_refused():
    sizes = {"model_dimensions": 8, "n_heads": 2, "query_dimensions": 4, "value_dimensions": 6}
    attention = AttentionBuilder.from_kwargs(**sizes).get("gated-deltanet")
    q = torch.randn(1, 3, 2, 4)
    with pytest.raises(ValueError, match=r"\(2, 4, 4\), but .* built for \(2, 4, 6\)"):
        attention(q, q, q, inputs=torch.randn(1, 3, 8))
