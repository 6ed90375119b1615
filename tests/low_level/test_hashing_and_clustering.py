import pytest
import torch

from fast_transformers.clustering.hamming import cluster
from fast_transformers.hashing import compute_hashes


@pytest.mark.parametrize("bits", [1, 40, 64])
def test_hashes_of_strided_input(backend, bits):
    x, planes = torch.randn(5, 9, requires_grad=True).T, torch.randn(6, bits).T
    buffer = torch.empty(9, dtype=torch.int64)
    assert compute_hashes(x, planes, buffer) is buffer
    expected = x.double() @ planes[:, :5].double().T > planes[:, 5]
    assert torch.equal((buffer[:, None] >> torch.arange(bits) & 1).bool(), expected)


@pytest.mark.parametrize("shape", [(4, 5), (65, 6)])
def test_planes_of_the_wrong_shape(shape):
    with pytest.raises(ValueError, match="A must have 1 to 64 rows of 6"):
        compute_hashes(torch.ones(3, 5), torch.ones(shape))


@pytest.mark.parametrize(("iterations", "moved"), [(1, [0b0001, 0b1110]), (2, [0b0000, 0b1111])])
def test_given_centroids_move_between_assignments(backend, iterations, moved):
    hashes = torch.tensor([[[0b0000, 0b1111, 0b0001, 0b1100, 0b1111, 0b0110]]])
    centroids = torch.tensor([[[0b0001, 0b1110]]])
    buffers = torch.empty(1, 1, 6).int(), torch.empty(1, 1, 2).int()
    lengths = torch.tensor([5]).int()
    groups, counts = cluster(hashes, lengths, *buffers, centroids, iterations=iterations, bits=4)
    assert groups is buffers[0] and counts is buffers[1]
    # With the moved centroids 1100 is a tie, which goes to the first.
    assert groups.flatten().tolist() == [0, 1, 0, 2 - iterations, 1, 3]
    assert counts.flatten().tolist() == [1 + iterations, 4 - iterations]
    assert centroids.flatten().tolist() == moved


@pytest.mark.parametrize("clusters", [4, 30])
def test_starts_from_distinct_real_positions(backend, clusters):
    hashes = torch.arange(12).expand(2, 2, 12)
    groups, counts = cluster(hashes, torch.tensor([4, 0]), clusters=clusters, iterations=1)
    assert groups.dtype == counts.dtype == torch.int32
    assert groups[0, :, :4].sort().values.tolist() == [[0, 1, 2, 3]] * 2
    assert (groups[0, :, 4:] == clusters + 1).all() and (groups[1] == clusters + 1).all()
    assert counts.sum(2).tolist() == [[4, 4], [0, 0]]


def test_follows_torch_seed():
    hashes, results = torch.randint(16, (1, 2, 50)), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        results.append(cluster(hashes, torch.tensor([50]), clusters=16, bits=4)[0].tolist())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bits", 65),
        ("clusters", 0),
        ("iterations", 0),
        ("lengths", torch.tensor([8, 250])),
        ("lengths", torch.tensor([8])),
        ("counts", torch.zeros(2, 1, 3).int()),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        cluster(torch.zeros(2, 1, 8).long(), **{"lengths": torch.tensor([8, 8]), name: value})
