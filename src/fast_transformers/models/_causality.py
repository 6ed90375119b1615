"""Refuses stacks that would see the future in spite of a causal mask."""

import torch
from torch import Tensor

from ..masking import TriangularCausalMask
from ..transformers import TransformerEncoder
from ._decoding import evaluating, twin_if_any

_TRIAL_LENGTH = 4


def refuse_leaky_types(encoder: TransformerEncoder) -> None:
    for index, layer in enumerate(encoder.layers):
        attention = getattr(getattr(layer, "attention", None), "inner_attention", None)
        if not getattr(attention, "can_be_causal", True):
            raise ValueError(
                f"encoder.layers.{index} has {type(attention).__name__}, which lets later tokens "
                'reach earlier ones. Choose a type such as "full", "local" or "causal-linear".'
            )


def check_causal(encoder: TransformerEncoder, embedding: Tensor) -> None:
    """A stack that can step is causal by construction. Any other is put to a trial."""
    refuse_leaky_types(encoder)
    if embedding.is_meta or twin_if_any(encoder) is not None:
        return
    generator, half = torch.Generator().manual_seed(0), _TRIAL_LENGTH // 2
    shape = 2, 1, _TRIAL_LENGTH, embedding.shape[1]
    x, other_future = torch.randn(shape, generator=generator, device="cpu").to(embedding)
    other_future[:, :half] = x[:, :half]
    mask, pasts = TriangularCausalMask(_TRIAL_LENGTH, device=x.device), []
    for inputs in x, other_future:
        with torch.no_grad(), evaluating(encoder), torch.random.fork_rng(devices=[]):
            pasts.append(encoder(inputs, mask)[:, :half])
    rounding = max(8 * torch.finfo(x.dtype).eps, 1e-5)
    if (pasts[0] - pasts[1]).abs().max() > rounding * pasts[0].abs().max():
        raise ValueError(
            "encoder lets later tokens reach earlier ones even under a causal mask. Each of its "
            "layers and attentions must obey attn_mask."
        )
