"""The first tokens of a sequence, which a sliding window keeps in view (Xiao et al. 2024).

They are attended to apart from the window, and the two softmaxes are then merged.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends import native
from .dense import suits_kernel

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


class Admitted(NamedTuple):
    """The first tokens after a step, and how that step attends."""

    keys: Tensor  # (N, count, G, E)
    values: Tensor
    seen: Tensor  # Int64 (N,): the real tokens so far.
    is_near: Tensor  # Bool (N, 1): whether the token is none of the first, and joins the window.
    is_filled: Tensor  # Bool (N, count).
    shift: Tensor  # Int64 (N, 1): what moves the query back to just one window after them.


def admitted(k: Tensor, v: Tensor, past: list[Tensor], count: int, behind: int) -> Admitted | None:
    """For a token (N, 1, G, ·) after the keys, values and count in `past`. None if no kernel suits.

    It is a kernel because a replay cannot look at the count.
    """
    if not suits_kernel(k, v, *past[:2], others=past[2:]):
        return None
    expected = [((x.shape[0], count, *x.shape[2:]), x.dtype) for x in (k, v)]
    if [(x.shape, x.dtype) for x in past] != [*expected, (k.shape[:1], torch.int64)]:
        return None
    return Admitted(*native.admit_token(k, v, past, behind))


def merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    """The softmax over two sets of keys, from the output and the lse of each."""
    (a, a_lse), (b, b_lse) = first, second
    share = (b_lse.clamp(min=_NO_KEYS) - a_lse.clamp(min=_NO_KEYS)).sigmoid()[..., None]
    if a.shape[1] == 1:  # A replay has no lerp.
        return (a * (1 - share) + b * share).to(a.dtype)
    return a.to(share.dtype).lerp(b.to(share.dtype), share).to(a.dtype)
