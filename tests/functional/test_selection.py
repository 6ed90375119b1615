"""Top keys, hashes and k-means. Whole-number inputs make every sum exact, and ties common."""

import numpy as np
import pytest
import torch
from backends.native.harness import guarded

from fast_transformers.functional.selection import hamming_kmeans, hash_bits, top_keys

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def guards_and_threads(threads):
    threads(3)
    with guarded():
        yield


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-7, 8, shape).to(dtype)


def check_top_keys(q, k, count, allowed=True, **options):
    """Distinct allowed keys whose scores are the best there are; -1 for each that is lacking."""
    found = top_keys(q, k, count, **options)
    k = k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("nlhe,nshe->nhls", q.double(), k)
    scores = scores.where(torch.as_tensor(allowed), -torch.inf)
    scores = torch.nn.functional.pad(scores, (1, count), value=-torch.inf)
    chosen = scores.gather(3, found + 1)
    assert found.shape == (*scores.shape[:3], count)
    assert torch.equal(chosen.sort(descending=True).values, scores.topk(count).values)
    assert torch.equal(found == -1, chosen == -torch.inf)
    ordered = found.sort().values
    assert ((ordered.diff() > 0) | (ordered[..., 1:] == -1)).all()


@pytest.mark.parametrize(
    ("batch", "length", "keys", "heads", "key_heads", "width", "count"),
    [
        (1, 1, 1, 1, 1, 1, 1),
        (2, 63, 65, 4, 2, 25, 2),
        (1, 65, 130, 2, 2, 64, 33),
        (1, 17, 5, 1, 1, 8, 9),
        (1, 600, 530, 1, 1, 8, 8),
        (1, 5, 5, 1, 1, 0, 2),
        (1, 5, 5, 1, 1, 4, 0),
        (1, 5, 0, 1, 1, 4, 3),
        (2, 0, 5, 1, 1, 4, 3),
        (0, 5, 5, 1, 1, 4, 3),
    ],
)
def test_top_keys(batch, length, keys, heads, key_heads, width, count):
    q, k = whole_numbers(batch, length, heads, width), whole_numbers(batch, keys, key_heads, width)
    check_top_keys(q, k, count)
    check_top_keys(q, k, count, torch.ones(length, keys).tril().bool(), causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_keys_under_masks_and_strides(dtype):
    q = whole_numbers(25, 4, 70, 2, dtype=dtype).permute(3, 2, 1, 0)
    k = whole_numbers(2, 300, 2, 50, dtype=dtype)[:, ::2, :, 1::2]
    key_mask, mask = torch.rand(2, 150) < 0.7, (torch.rand(150, 70) < 0.1).T
    k[~key_mask] = torch.nan
    check_top_keys(q, k, 10, key_mask[:, None, None] & mask, key_mask=key_mask, mask=mask)


@pytest.mark.parametrize("sign", [1, -1])
def test_top_keys_of_scores_that_only_rise_or_only_fall(sign):
    k = torch.arange(-100.0, 100).view(1, 200, 1, 1)
    check_top_keys(torch.full((1, 3, 1, 1), float(sign)), k, 101)


def test_a_nan_key_is_chosen_so_that_it_shows():
    q, k = torch.randn(1, 20, 1, 8), torch.randn(1, 150, 1, 8)
    k[0, 140, 0, 7] = torch.nan
    assert (top_keys(q, k, 2) == 140).any(3).all()
    q[0, 0] = torch.nan
    assert (top_keys(q, k, 2) >= 0).all()


def unsigned(words):
    return [word % 2**64 for word in words.flatten().tolist()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "bits"),
    [((1,), 1), ((49, 25), 17), ((2, 33, 3, 64), 64), ((3, 5, 7), 63), ((4, 0), 5), ((0, 4), 5)],
)
def test_hash_bits(shape, bits, dtype):
    x = whole_numbers(*shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    planes = whole_numbers(shape[-1] + 1, bits).T
    above = x.long() @ planes[:, :-1].long().T > planes[:, -1]
    expected = [sum(bit << b for b, bit in enumerate(row)) for row in above.view(-1, bits).tolist()]
    found = hash_bits(x, planes)
    assert found.shape == shape[:-1]
    assert unsigned(found) == expected


def nearest(words, centroids):
    """The first of the closest centroids, for each word."""
    distances = [[(word ^ centroid).bit_count() for centroid in centroids] for word in words]
    return [row.index(min(row)) for row in distances]


def majority(words, bits):
    return sum((2 * sum(word >> b & 1 for word in words) > len(words)) << b for b in range(bits))


@pytest.mark.parametrize(
    ("length", "clusters", "bits"), [(90, 7, 64), (100, 5, 33), (20, 30, 4), (9, 1, 1), (0, 2, 8)]
)
def test_each_round_of_kmeans_is_a_step_of_lloyd(length, clusters, bits):
    def words(count):
        return torch.randint(-(2**63), 2**63 - 1, (count, 2, 3)).permute(2, 1, 0)

    hashes, start = (x if bits == 64 else x % 2**bits for x in (words(length), words(clusters)))
    real = torch.rand(3, length) < torch.tensor([[1.0], [0.6], [0.0]])
    rounds = []
    for iterations in 1, 2, 3, 4:
        torch.manual_seed(1)  # A longer run then begins with the restarts of a shorter one.
        rounds.append(hamming_kmeans(hashes, real, start, iterations=iterations, bits=bits))
    assert torch.equal(rounds[0][2], start)
    for n, h in np.ndindex(3, 2):
        points, members = unsigned(hashes[n, h, real[n]]), []
        for groups, counts, centroids in rounds:
            centres = unsigned(centroids[n, h])
            for centre, own in zip(centres, members, strict=False):
                assert centre == majority(own, bits) if own else centre < 2**bits
            chosen = nearest(points, centres)
            members = [
                [point for point, group in zip(points, chosen, strict=True) if group == cluster]
                for cluster in range(clusters)
            ]
            assert groups[n, h, real[n]].tolist() == chosen
            assert (groups[n, h, ~real[n]] == -1).all()
            assert counts[n, h].tolist() == list(map(len, members))


def test_empty_clusters_restart_from_the_seed():
    def centroids(seed):
        torch.manual_seed(seed)
        zeros = torch.zeros(1, 1, 5, dtype=torch.int64)
        return unsigned(hamming_kmeans(zeros, None, zeros, iterations=2, bits=np.int64(48))[2])

    assert centroids(1) == centroids(1) != centroids(2)
    assert len(set(centroids(1))) == 5
