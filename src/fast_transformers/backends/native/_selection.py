"""The calls of csrc/select."""

import torch
from torch import Tensor

from ..._support.torch_internals.tracing import profiled
from ..calls import HashBits, KMeans, Softmax, TopBlocks, TopKeys
from . import _library
from ._softmax import softmax_fields


def top_keys(call: TopKeys) -> tuple[Tensor, ...]:
    results = call.empty_results()
    _library.active().run("top_keys", **softmax_fields(call.scoring()), best=results[0])
    return results


def top_blocks(call: TopBlocks) -> tuple[Tensor, ...]:
    results, fields = call.empty_results(), call._asdict()
    del fields["top"]
    _library.active().run("top_blocks", **fields, best=results[0])
    return results


@profiled
def summarize_blocks(
    k: Tensor, key_mask: Tensor | None, summaries: Tensor, size: int, centres: int, only_new: bool
) -> None:
    """Fills `summaries`. See `functional.block_steps`."""
    fields = {"k": k, "key_mask": key_mask, "summaries": summaries, "only_new": only_new}
    _library.active().run("summarize_blocks", **fields, size=size, centres=centres)


@profiled
def block_step(
    call: Softmax, summaries: Tensor, size: int, centres: int, recent: int, top: int
) -> tuple[Tensor, Tensor]:
    """The output and the lse of one query, over the blocks that TopBlocks would give it."""
    output, lse = call.empty_results()[:2]
    fields = softmax_fields(call) | dict.fromkeys(("peak", "total", "wide_output"))
    fields |= {"output": output, "lse": lse if call.return_lse else None, "summaries": summaries}
    _library.active().run(
        "block_step", **fields, size=size, centres=centres, recent=recent, top=top
    )
    return output, lse


@profiled
def admit_token(k: Tensor, v: Tensor, past: list[Tensor], behind: int) -> list[Tensor]:
    """See `functional.global_tokens.admitted`."""
    batch, count = past[0].shape[:2]
    results = [x.new_empty(x.shape) for x in past]
    results += [k.new_empty((batch, size), dtype=torch.bool) for size in (1, count)]
    results.append(past[2].new_empty((batch, 1)))
    names = "first_k first_v seen next_k next_v next_seen is_near is_filled shift".split()
    fields = dict(zip(names, past + results, strict=True))
    _library.active().run("admit_token", k=k, v=v, behind=min(behind, 1 << 60), **fields)
    return results


def hash_bits(call: HashBits) -> tuple[Tensor, ...]:
    results = call.empty_results()
    _library.active().run("hash_bits", **call._asdict(), hashes=results[0])
    return results


def kmeans(call: KMeans) -> tuple[Tensor, ...]:
    results = groups, counts, centroids = call.empty_results()
    _library.active().run(
        "kmeans",
        hashes=call.hashes,
        real=call.real,
        initial=call.centroids,
        restarts=call.restarts,
        bits=call.bits,
        groups=groups,
        counts=counts,
        centroids=centroids,
    )
    return results
