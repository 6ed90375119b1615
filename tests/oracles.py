"""The operators as obvious float64 loops, and the comparison that every back end must pass."""

from itertools import pairwise

import torch
from torch.nn.functional import elu, pad

# The largest error, as a share of the largest expected magnitude. A low-precision result is
# rounded once, and a gradient is computed from rounded outputs: a few units in the last place.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
CONSTANTS = "dropped", "alibi"  # Float arguments without a gradient.


def spans(cu_seqlens, length):
    edges = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    return list(pairwise(edges))


def softmax_attention(
    q, k, v, *, causal=False, window=None, offset=0, key_mask=None, mask=None, scale=None,
    cu_seqlens=None, softcap=None, sinks=None, alibi=None, return_lse=False, dropped=None,
):  # fmt: skip
    """`dropped` (N,H,L,S) multiplies the normalised weights."""
    (batch, length, heads, width), keys = q.shape, k.shape[1]
    allowed = torch.ones(batch, heads, length, keys, dtype=torch.bool, device=q.device)
    for i in range(length):
        if causal:
            allowed[:, :, i, max(0, i + offset + 1) :] = False
        if window:
            allowed[:, :, i, : max(0, i + offset - window[0])] = False
            allowed[:, :, i, max(0, i + offset + window[1] + 1) :] = False
    for start, stop in spans(cu_seqlens, length) if cu_seqlens is not None else []:
        allowed[:, :, start:stop, :start] = allowed[:, :, start:stop, stop:] = False
    if key_mask is not None:
        allowed &= key_mask[:, None, None]
        k, v = (torch.where(key_mask[:, :, None, None], x, 0) for x in (k, v))
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("nlhe,nshe->nhls", q, k) * (width**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None:
        i, j = (torch.arange(count, device=q.device) for count in (length, keys))
        scores = scores - alibi[:, None, None].to(q.dtype) * (i[:, None] + offset - j).abs()
    if mask is not None and mask.dtype == torch.bool:
        allowed &= mask
    elif mask is not None:
        allowed &= mask != -torch.inf
        scores = scores + mask
    sinks = q.new_full((heads,), -torch.inf) if sinks is None else sinks
    sinks = sinks[:, None, None].expand(batch, heads, length, 1)
    scores = torch.cat([scores.masked_fill(~allowed, -torch.inf), sinks], 3)
    empty = ~allowed.any(3, keepdim=True) & (sinks == -torch.inf)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3)[..., :-1] * ~empty
    y = torch.einsum("nhls,nshd->nlhd", weights if dropped is None else weights * dropped, v)
    return (y, scores.logsumexp(3).masked_fill(empty[..., 0], -torch.inf).mT) if return_lse else y


def _scan(q, k, v, beta, log_decay, key_mask, cu_seqlens, state, feature, causal):
    """Numerators (N,L,H,D), denominators (N,L,H,1) and the final (S, z)."""
    (batch, length, heads, width), (_, keys, key_heads, value_width) = q.shape, v.shape
    real = k.new_ones(batch, keys, dtype=torch.bool) if key_mask is None else key_mask
    log_decay = k.new_zeros(batch, keys, key_heads) if log_decay is None else log_decay
    log_decay = log_decay if log_decay.dim() == 4 else log_decay[..., None]

    def tokens(x):
        """(N·G,1,·) for each position: the gradient of each x[:, t] would be as large as x."""
        x = torch.where(real[:, :, None, None], x, 0)
        return x.transpose(0, 1).flatten(1, 2)[:, :, None].unbind()

    # The key sum z is the memory of a value that is always 1, and so a last column of S.
    values, decays = tokens(pad(v, (0, 1), value=1)), [x.mT.exp() for x in tokens(log_decay)]
    key_features = tokens(feature(torch.where(real[:, :, None, None], k, 0)))
    grouped = feature(q).unflatten(2, (key_heads, heads // key_heads))
    query_features = grouped.transpose(0, 1).flatten(1, 2).unbind()
    betas = None if beta is None else tokens(beta[..., None])

    rows, ends = [], []
    for index, (start, stop) in enumerate(spans(cu_seqlens, keys)):
        memory = k.new_zeros(batch * key_heads, width, value_width + 1)
        if state is not None:
            given, key_sum = (x[index * batch : (index + 1) * batch] for x in state)
            memory = torch.cat([given, key_sum[..., None]], 3).flatten(0, 1)
        queries = range(length) if cu_seqlens is None else range(start, stop)
        for t in range(start, stop):
            key, value, memory = key_features[t], values[t], decays[t] * memory
            if beta is not None:
                value = betas[t] * (value - key @ memory)
            memory = memory + key.mT * value
            if causal and t < length:
                rows.append(query_features[t] @ memory)
        rows += [query_features[t] @ memory for t in queries if not causal or t >= stop]
        ends.append(memory.unflatten(0, (batch, key_heads)))
    y = torch.stack(rows) if rows else q.new_zeros(0)
    y = y.view(length, batch, heads, value_width + 1).transpose(0, 1).contiguous()
    end = torch.cat(ends)
    return y[..., :-1], y[..., -1:], (end[..., :-1], end[..., -1])


def linear_attention(
    q, k, v, *, causal=False, feature_map="elu", normalize=True, eps=1e-6, log_decay=None,
    key_mask=None, cu_seqlens=None, state=None, return_state=False,
):  # fmt: skip
    feature = (lambda x: elu(x) + 1) if feature_map else (lambda x: x)
    y, total, state = _scan(q, k, v, None, log_decay, key_mask, cu_seqlens, state, feature, causal)
    y = y / (total + eps) if normalize else y
    return (y, state) if return_state else y


def delta_attention(
    q, k, v, beta, *, log_decay=None, scale=None, normalize_qk=False, key_mask=None,
    cu_seqlens=None, state=None, return_state=False,
):  # fmt: skip
    def feature(x):
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if normalize_qk else x

    state = None if state is None else (state, state.new_zeros(state.shape[:3]))
    y, _, state = _scan(q, k, v, beta, log_decay, key_mask, cu_seqlens, state, feature, True)
    y = y * (q.shape[3] ** -0.5 if scale is None else scale)
    return (y, state[0]) if return_state else y


def leaves(nested):
    return [nested] if torch.is_tensor(nested) else [x for part in nested for x in leaves(part)]


def evaluate(function, arguments, dtype=None):
    """The results of `function(**arguments)`, then the gradient of every float input, by name."""
    inputs = {}

    def track(name, value):
        if name == "state" and isinstance(value, tuple):
            return tuple(track(f"state{index}", part) for index, part in enumerate(value))
        if torch.is_tensor(value) and value.is_floating_point() and name not in CONSTANTS:
            inputs[name] = value = value.detach().to(dtype or value.dtype).requires_grad_()
        return value

    results = leaves(function(**{name: track(name, value) for name, value in arguments.items()}))
    loss = inputs["q"][:0].sum()  # Zero, but part of the graph even if every result is empty.
    for result in results:  # The cotangent is exact in every dtype.
        waves = torch.arange(result.numel(), device=result.device).mul(1.7).sin().bfloat16()
        loss = loss + (result * waves.view(result.shape).to(result.dtype)).sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    named = {f"result {index}": result.detach() for index, result in enumerate(results)}
    return named | {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}


def assert_matches(function, oracle, floor=1.0, **arguments):
    """Compares outputs and gradients. Errors count against a magnitude of at least `floor`."""
    tolerance = TOLERANCES[arguments["q"].dtype]
    got, expected = evaluate(function, arguments), evaluate(oracle, arguments, torch.float64)
    assert got["result 0"].dtype == arguments["q"].dtype
    assert got["result 0"].is_contiguous()
    for name, want in expected.items():
        magnitude = max(floor, want.nan_to_num(neginf=0).abs().max().item() if want.numel() else 0)
        torch.testing.assert_close(
            got[name].double(),
            want,
            rtol=0,
            atol=tolerance * magnitude,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def random_qkv(batch, length, keys, heads, key_heads, width, value_width, dtype=torch.float32):
    return {
        "q": torch.randn(batch, length, heads, width).to(dtype),
        "k": torch.randn(batch, keys, key_heads, width).to(dtype),
        "v": torch.randn(batch, keys, key_heads, value_width).to(dtype),
    }
