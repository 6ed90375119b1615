import pytest
from distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    workers = Ranks(3, tmp_path_factory.mktemp("rendezvous"))
    yield workers
    workers.stop()
