"""How ranks agree on a call before any data moves, so that a mismatch is an error and no hang."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None

_comparisons = 0


class ShardError(ValueError, RuntimeError):
    """A fault on some rank, raised on all of them."""


class Shards(NamedTuple):
    """One sequence, cut into consecutive pieces in the order of the ranks."""

    group: Group
    rank: int
    queries: list[int]  # Each rank's length.
    keys: list[int]
    padded: bool  # Whether any rank has a key mask.


def agree(group: Group, q: Tensor, k: Tensor, key_mask: Tensor | None, **call: object) -> Shards:
    """Shares the lengths, once all ranks prove to be making the same `call` on like tensors."""
    described = (f"{name}={_describe(value)}" for name, value in dict(q=q, k=k, **call).items())
    facts = q.shape[1], k.shape[1], key_mask is not None
    queries, keys, padded = _compare(group, ", ".join(described), facts)
    return Shards(group, dist.get_rank(group), queries, keys, any(padded))


@contextmanager
def shared_errors(group: Group) -> Iterator[None]:
    """Passes an error to the other ranks, as long as they are on their way to `agree`."""
    if not dist.is_initialized():
        raise RuntimeError(
            "There is no process group. Call torch.distributed.init_process_group() first."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("group does not include this process. Pass a group that does.")
    before = _comparisons
    try:
        yield
    except Exception as error:
        if _comparisons != before:
            raise  # The others have moved on, and are not listening.
        _compare(group, f"{type(error).__name__}: {error}", None)


def _control_device(group: Group) -> torch.device:
    """Where this group can exchange a few numbers."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or "gloo" in dist.get_backend_config(group):
        return torch.device("cpu")
    return accelerator


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    shape = ", ".join("L" if axis == 1 else str(size) for axis, size in enumerate(value.shape))
    # A rank that needs no gradient would miss the exchanges of the backward pass.
    gradient = " with gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"({shape}) {value.dtype}{gradient}"


def _compare(group: Group, text: str, facts: tuple[int, int, int] | None) -> list[list[int]]:
    """Each fact, by rank. ShardError if a rank has no facts, having failed, or the texts differ."""
    global _comparisons
    _comparisons += 1
    size = dist.get_world_size(group)
    row = [zlib.crc32(text.encode()), facts is None, *(facts or (0, 0, 0))]
    mine = torch.tensor(row, dtype=torch.int64, device=_control_device(group))
    rows = mine.new_empty(size, len(row))
    dist.all_gather(list(rows), mine, group)
    checksums, failed, *columns = rows.T.tolist()
    if len(set(checksums)) == 1 and not any(failed):
        return columns

    texts = [""] * size
    dist.all_gather_object(texts, text, group)
    if any(failed):
        rank = failed.index(True)
        raise ShardError(f"Rank {rank} failed with {texts[rank]}")
    rank = next(rank for rank in range(size) if texts[rank] != texts[0])
    raise ShardError(
        "Shards may differ only in their length L, but the ranks make different calls.\n"
        f"Rank 0: {texts[0]}\nRank {rank}: {texts[rank]}"
    )
