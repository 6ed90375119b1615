"""Tries whether an attention type of the user's keeps its promise. Passing proves nothing.

Each run takes a fresh copy of the inner attention, in float32 on the CPU. So the model is left as
it was, and a length that the type does not take is an exception, which counts as no evidence.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._support.plain import runs_shipped_code
from ..attention import AttentionLayer
from ..masking import FullMask, TriangularCausalMask
from ..recurrent.attention.stepping import stepping_class
from ._evaluation import without_training

_SHORT = 12
#: For each length, the tokens that stay. A type may leak only within blocks, or only between them.
_CUTS = {_SHORT: (1, 7, 11), 300: (151, 299)}


def has_foreign_type(layer: nn.Module) -> bool:
    """Whether it is an attention layer whose inner attention runs anything but shipped code."""
    inner = layer.inner_attention if isinstance(layer, AttentionLayer) else None
    return isinstance(inner, nn.Module) and not all(map(runs_shipped_code, inner.modules()))


def sees_the_future(layer: AttentionLayer) -> bool:
    """Whether other tokens at the end change earlier outputs, under a causal mask."""
    for length, cuts in _CUTS.items():
        with suppress(Exception):
            tokens, others = _tokens(layer, length, 0), _tokens(layer, length, 1)
            whole = _at_once(layer, tokens)
            for cut in cuts:
                pairs = zip(tokens, others, strict=True)
                changed = [torch.cat([a[:, :cut], b[:, cut:]], 1) for a, b in pairs]
                if _differ(_at_once(layer, changed)[:, :cut], whole[:, :cut], 1e-5):
                    return True
    return False


def steps_otherwise(layer: AttentionLayer) -> bool:
    """Whether its steps differ from a whole pass, as when it mixes tokens outside its context."""
    with suppress(Exception):
        tokens, outputs, state = _tokens(layer, _SHORT, 0), [], None
        with _copy_of(layer) as inner:
            inner.__class__ = stepping_class(type(inner))
            for x, q, k, v in zip(*(part.unbind(1) for part in tokens), strict=True):
                y, state = inner.forward(q, k, v, state, **layer._extras(x))
                outputs.append(y)
        return _differ(torch.stack(outputs, 1), _at_once(layer, tokens), 1e-4)
    return False


def _differ(a: Tensor, b: Tensor, rounding: float) -> bool:
    return bool((a - b).abs().max() > rounding * b.abs().max())


def _tokens(layer: AttentionLayer, length: int, seed: int) -> list[Tensor]:
    """The layer's input, and the queries, keys and values that its inner attention is given."""
    sizes, key_heads = layer._saved_options(), layer.n_kv_heads or layer.n_heads
    shapes = [(sizes["d_model"],), (layer.n_heads, sizes["d_keys"])]
    shapes += [(key_heads, sizes["d_keys"]), (key_heads, sizes["d_values"])]
    generator = torch.Generator().manual_seed(seed)
    x, q, k, v = (
        torch.randn(1, length, *shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in shapes
    )
    return [x, q, *layer._fit_heads(k, v)]


def _at_once(layer: AttentionLayer, tokens: list[Tensor]) -> Tensor:
    x, *heads = tokens
    causal = TriangularCausalMask(x.shape[1], device="cpu")
    real = FullMask(1, x.shape[1], device="cpu")
    with _copy_of(layer) as inner:
        return inner.forward(*heads, causal, real, real, **layer._extras(x))  # type: ignore[no-any-return]


@contextmanager
def _copy_of(layer: AttentionLayer) -> Iterator[Any]:
    """Every copy draws the same random numbers."""
    inner = layer.inner_attention
    held = (x for module in inner.modules() for x in vars(module).values())
    detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        inner = without_training(copy.deepcopy(inner, detached)).to("cpu", torch.float32)
        for weight in inner.parameters():
            if not weight.any():  # A gate that starts shut would hide what is behind it.
                weight.fill_(0.1)
        yield inner
