import pytest
import torch

from fast_transformers import use_backend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "native"])
def backend(request):
    """Forces each CPU back end in turn, so that a fallback is an error."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def threads():
    """A setter of torch's thread count, which is put back after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
