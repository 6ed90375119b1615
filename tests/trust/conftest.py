import pytest
from trust.harness import KERNELS, running_on


@pytest.fixture(params=KERNELS)
def kernels(request):
    with running_on(request.param):
        yield request.param
