"""The calls of csrc/select."""

from torch import Tensor

from ..calls import HashBits, KMeans, TopBlocks, TopKeys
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
