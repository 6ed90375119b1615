"""Refuses stacks that would see the future in spite of a causal mask."""

from typing import Any

import torch
from torch import nn

from ..attention import AttentionLayer, InnerAttention
from ..masking import TriangularCausalMask
from ._evaluation import in_eval_mode

_TRIAL_LENGTH = 12


def refuse_leaky_types(encoder: nn.Module) -> None:
    for path, module in encoder.named_modules(prefix="encoder"):
        if not getattr(module, "can_be_causal", True):
            raise ValueError(
                f"{path.partition('.attention')[0]} has {type(module).__name__}, which lets "
                'later tokens reach earlier ones. Choose a type such as "full" or "causal-linear".'
            )


def check_causal(encoder: Any, width: int) -> None:
    """The library's own code is causal by construction. Any other is put to a trial."""
    refuse_leaky_types(encoder)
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
