"""Refuses stacks that would see the future in spite of a causal mask."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._support.torch_internals.tensors import ordinary
from ..attention import AttentionLayer, InnerAttention
from ..masking import TriangularCausalMask
from ._evaluation import in_eval_mode
from ._trials import has_foreign_type, sees_the_future

_TRIAL_LENGTH = 12
#: The inner attentions that need no further trial, with the code that they had.
_passed: WeakKeyDictionary[nn.Module, tuple[int, ...]] = WeakKeyDictionary()


def refuse_leaky_types(encoder: nn.Module, afresh: bool = False) -> None:
    """A type of the user's is also tried: when it is first seen, and with `afresh`."""
    may_try = ordinary()  # No compiler or transform would follow the trial.
    for path, module in encoder.named_modules(prefix="encoder"):
        if not getattr(module, "can_be_causal", True):
            raise ValueError(
                f"{path.partition('.attention')[0]} has {type(module).__name__}, which lets "
                'later tokens reach earlier ones. Choose a type such as "full" or "causal-linear".'
            )
        if may_try and isinstance(module, AttentionLayer) and _fails_its_trial(module, afresh):
            raise ValueError(
                f"{path.partition('.attention')[0]} has {type(module.inner_attention).__name__}, "
                "which lets later tokens reach earlier ones even under a causal mask. An `attend` "
                "must mix tokens only through its context, and a forward must obey attn_mask."
            )


def _fails_its_trial(layer: AttentionLayer, afresh: bool) -> bool:
    inner = layer.inner_attention
    if not isinstance(inner, nn.Module):
        return False
    owners = inner, type(inner)
    code = tuple(id(vars(x).get(name)) for x in owners for name in ("attend", "forward"))
    if not afresh and _passed.get(inner) == code:
        return False
    if has_foreign_type(layer):
        if any(weight.is_meta for weight in inner.parameters()):
            return False
        if sees_the_future(layer):
            _passed.pop(inner, None)
            return True
    _passed[inner] = code
    return False


def check_causal(encoder: Any, width: int) -> None:
    """The library's own code is causal by construction. Any other is put to a trial."""
    refuse_leaky_types(encoder, afresh=True)
    like = next(encoder.parameters(), torch.empty(0))
    if like.is_meta or all(map(_obeys_its_mask, encoder.modules())):
        return
    encoder, generator = in_eval_mode(encoder), torch.Generator().manual_seed(0)
    shape = 2, 1, _TRIAL_LENGTH, width
    x, other = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)
    mask = TriangularCausalMask(_TRIAL_LENGTH, device=x.device)

    def encoded(shared: int) -> torch.Tensor:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return encoder(torch.cat([x[:, :shared], other[:, shared:]], 1), mask)  # type: ignore[no-any-return]

    whole, rounding = encoded(_TRIAL_LENGTH), max(8 * torch.finfo(x.dtype).eps, 1e-5)
    for shared in 2, 7:  # Two cuts, since a type may leak only within blocks.
        if (encoded(shared) - whole)[:, :shared].abs().max() > rounding * whole.abs().max():
            raise ValueError(
                "encoder lets later tokens reach earlier ones even under a causal mask. Each of "
                "its layers and attentions must obey attn_mask."
            )


def _obeys_its_mask(module: nn.Module) -> bool:
    if "forward" in vars(module):
        return False
    if isinstance(module, AttentionLayer) and not isinstance(
        module.inner_attention, InnerAttention
    ):
        return False
    return type(module).forward.__module__.startswith(("fast_transformers.", "torch."))
