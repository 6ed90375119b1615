"""Functions that need only the real rows. Each gives None for a call that is not of that kind."""

from typing import Any

import torch
from torch import Tensor

from ..._masks.pattern import Pattern, as_bools, find_pattern
from ...functional import dense, softmax_attention
from ._rows import Rows, Tokens

ELEMENTWISE = frozenset(
    """add radd iadd sub rsub isub mul rmul imul div truediv rdiv itruediv neg pow square
    sqrt rsqrt exp erf tanh sigmoid gelu silu relu mish softplus clamp dropout to float
    type_as bfloat16 half clone contiguous detach""".split()
)
VIEWS = frozenset(
    """view reshape flatten unflatten transpose permute movedim squeeze unsqueeze expand
    getitem split chunk unbind narrow select""".split()
)
_FAR = 1 << 32  # A stride that tells the tokens' axes from any other.


def on_real_rows(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in ELEMENTWISE:
        return _elementwise(name, function, args, kwargs)
    if name in VIEWS:
        return _view(function, args, kwargs)
    if function is softmax_attention:
        return _attention(*args, **kwargs)
    if name == "scaled_dot_product_attention":
        return _sdpa(*args, **kwargs)
    if name == "cat":
        return _cat(*args, **kwargs)
    last: Any = (*args[1:2], kwargs.get("dim"))[0]
    if name in ("linear", "rowwise") or (
        name.endswith(("layer_norm", "rms_norm")) and len(args) > 1 and len(last) == 1
    ):
        return _along_last_axis(function, args, kwargs)
    if name in ("mean", "sum") and last == -1 and (*args[2:3], kwargs.get("keepdim"))[0]:
        return _along_last_axis(function, args, kwargs)
    return None


def _along_last_axis(function: Any, args: Any, kwargs: dict[str, Any]) -> Rows | None:
    """Further tensors are weights, unless they are rows like the first."""
    x = args[0] if args else None
    if not isinstance(x, Rows) or len(x.shape) - 1 in x.axes:
        return None
    others = [other for other in args if isinstance(other, Rows)]
    if any(other[:2] != x[:2] or len(other.shape) != len(x.shape) for other in others):
        return None
    if any(isinstance(other, Rows) for other in kwargs.values()):
        return None
    given = [other.data if isinstance(other, Rows) else other for other in args]
    return x._replace(data=dense.REPLACEMENTS.get(function, function)(*given, **kwargs))


def _cat(tensors: Any, dim: int = 0, **others: Any) -> Rows | None:
    """Along the last axis; or onto nothing, which is how a cache starts."""
    parts = [x for x in tensors if isinstance(x, Rows) or x.numel()]
    if others or not all(isinstance(x, Rows) for x in parts) or (len(parts) > 1 and dim != -1):
        return None
    if len(parts) == 1:
        return parts[0]._replace(data=parts[0].data.clone())  # type: ignore[no-any-return]
    return _along_last_axis(lambda *data: torch.cat(data, -1), parts, {})


def _elementwise(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Rows | None:
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, (Rows, Tensor))]
    first = next(x for x in operands if isinstance(x, Rows))
    tokens, rank = first.tokens, max(len(x.shape) for x in operands)
    if name in ("to", "type_as"):  # A second tensor only lends its dtype.
        operands, rank = operands[:1], len(first.shape)
    axes = tuple(axis + rank - len(first.shape) for axis in first.axes)
    given = {}
    for x in operands:
        lacking = rank - len(x.shape)
        if isinstance(x, Rows):
            if x.tokens is not tokens or tuple(axis + lacking for axis in x.axes) != axes:
                return None
            given[id(x)] = x.data[(slice(None), *[None] * lacking)] if lacking else x.data
        elif x.dim():
            whole = x[(None,) * lacking]
            if all(whole.shape[axis] == 1 for axis in axes):
                given[id(x)] = whole.squeeze(axes)
            elif "mul" in name and not tokens.take(whole, axes, tokens.padding[-1:]).any():
                return None  # It may be the mask, which makes the padded rows known.
            else:
                given[id(x)] = tokens.take(whole, axes)
    if id(first) not in given:
        return None

    def swap(x: Any) -> Any:
        return given.get(id(x), x.data if isinstance(x, Rows) else x)

    function = dense.REPLACEMENTS.get(function, function)
    data = function(*map(swap, args), **{key: swap(x) for key, x in kwargs.items()})
    return (
        Rows(tokens, axes, data)
        if isinstance(data, Tensor) and data.is_cpu and data.is_floating_point()
        else None
    )


def _view(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The view is taken of a tensor without memory, whose strides tell where the tokens went."""
    x, indices = args[0], args[1] if len(args) > 1 and isinstance(args[1], tuple) else args[1:]
    if not isinstance(x, Rows) or any(isinstance(i, (Rows, Tensor)) for i in indices):
        return None
    own = (x.tokens.real.shape[1] * _FAR, _FAR)[-len(x.axes) :]
    for copies in False, True:
        data = x.data.contiguous() if copies else x.data
        outline = torch.empty_strided(
            x.shape, x.among(data.stride()[1:], own), dtype=data.dtype, device="meta"
        )
        try:
            views = function(outline, *args[1:], **kwargs)
        except RuntimeError:
            continue
        found = [
            _viewed(x.tokens, data, view)
            for view in ([views] if isinstance(views, Tensor) else views)
        ]
        if all(rows is not None for rows in found):
            return found[0] if isinstance(views, Tensor) else tuple(found)
    return None


def _viewed(tokens: Tokens, data: Tensor, view: Tensor) -> Rows | None:
    (batch, length), layout = tokens.real.shape, list(zip(view.shape, view.stride(), strict=True))
    wanted = [(batch, length * _FAR), (length, _FAR)]
    wanted = [(batch * length, _FAR)] if (batch * length, _FAR) in layout else wanted
    if not all(axis in layout for axis in wanted) or view.dtype != data.dtype:
        return None
    axes = tuple(map(layout.index, wanted))
    rest = [
        (size, 0 if size == 1 else step) for i, (size, step) in enumerate(layout) if i not in axes
    ]
    sizes, strides = zip((len(data), data.stride(0)), *rest, strict=True)
    offset = data.storage_offset() + view.storage_offset()
    if sizes == data.shape and strides == data.stride() and offset == data.storage_offset():
        return Rows(tokens, axes, data)
    # The gradient of a plain view is free, and that of any other a copy.
    is_plain = data.is_contiguous() and strides == torch.empty(sizes, device="meta").stride()
    if is_plain and torch.Size(sizes).numel() == data.numel():
        return Rows(tokens, axes, data.view(sizes))
    return Rows(tokens, axes, data.as_strided(sizes, strides, offset))


def _sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rows | None:
    if not all(isinstance(x, Rows) and len(x.shape) == 4 for x in (query, key, value)):
        return None
    heads_last = [_view(Tensor.transpose, (x, 1, 2), {}) for x in (query, key, value)]
    mask = (
        attn_mask[None, None]
        if isinstance(attn_mask, Tensor) and attn_mask.dim() == 2
        else attn_mask
    )
    y = _attention(*heads_last, mask=mask, dropout=dropout_p, causal=is_causal, scale=scale)
    return None if y is None else _view(Tensor.transpose, (y, 1, 2), {})


def _attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    key_mask: Any = None,
    mask: Any = None,
    **options: Any,
) -> Rows | None:
    """Self attention that hides the padding is that of the real tokens, packed."""
    if not all(isinstance(x, Rows) and x[:2] == q[:2] and len(x.shape) == 4 for x in (q, k, v)):
        return None
    tokens, real = q.tokens, q.tokens.real
    pattern = Pattern(key_mask=key_mask) if mask is None else _pattern(tokens, mask)
    if (
        q.axes != ((0, 1) if len(real) > 1 else (1,))
        or pattern is None
        or pattern.starts is not None
    ):
        return None
    causal, seen = causal or pattern.causal, torch.ones_like(real)
    for shown in key_mask, pattern.key_mask:
        seen = seen if shown is None else seen & shown
    if causal:  # No real query sees the padding at the end.
        seen = seen & (real.flip(1).cumsum(1).flip(1) > 0)
    if not torch.equal(seen, real) or (pattern.window is not None and tokens.has_holes):
        return None
    q_rows, k_rows, v_rows = (
        x.data.view(1, -1, *x.data.shape[-2:]) if len(real) == 1 else x.data[None]
        for x in (q, k, v)
    )
    y = softmax_attention(
        q_rows,
        k_rows,
        v_rows,
        causal=causal,
        window=pattern.window,
        cu_seqlens=tokens.cu_seqlens,
        **options,
    )
    return Rows(tokens, q.axes, y[0] if len(real) > 1 else y[0, :, None])


def _pattern(tokens: Tokens, mask: Any) -> Pattern | None:
    batch, length = tokens.real.shape
    if type(mask) is not Tensor or mask.dim() != 4 or mask.shape[3] != length:
        return None
    if id(mask) not in tokens.patterns:
        allowed = as_bools(mask, torch.finfo(mask.dtype).min if mask.is_floating_point() else 0)
        tokens.patterns[id(mask)] = mask, find_pattern(allowed.expand(batch, -1, length, length))
    return tokens.patterns[id(mask)][1]
