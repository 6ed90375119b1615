"""The first tokens of a sequence, which a sliding window keeps in view (Xiao et al. 2024).

They are attended to apart from the window, and the two softmaxes are then merged.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_NO_KEYS = -1e37  # In the place of an lse of −∞, so that two of them have a difference.


def first_tokens(real: Tensor, count: int, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each position's sequence, (N, L), and where its first real tokens are, (N, C, count).

    `real` is bool (N, L). A sequence with fewer has −1 for the rest.
    """
    batch, length = real.shape
    places = torch.arange(length, device=real.device)
    bounds = places.new_tensor([0, length]) if cu_seqlens is None else cu_seqlens
    totals = real.long().cumsum(1)
    before = pad(totals, (1, 0))[:, bounds.clamp(0, length), None]
    wanted = before[:, :-1] + torch.arange(1, count + 1, device=real.device)
    found = torch.searchsorted(totals, wanted.flatten(1)).view(wanted.shape)
    owners = torch.bucketize(places, bounds, right=True) - 1
    return owners.expand(batch, length), found.where(wanted <= before[:, 1:], -1)


def merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    """The softmax over two sets of keys, from the output and the lse of each."""
    (a, a_lse), (b, b_lse) = first, second
    share = (b_lse.clamp(min=_NO_KEYS) - a_lse.clamp(min=_NO_KEYS)).sigmoid()[..., None]
    return (a * (1 - share) + b * share).to(a.dtype)
