"""What the releases stored still opens and runs. See make_released_models.py, make_format_2.py."""

import io
import lzma
import zlib
from pathlib import Path

import pytest
import torch
from conformance import saved_models as saved

HERE = Path(__file__).parent
FIRST = torch.load(HERE / "released_models.pt", weights_only=True)
SECOND = torch.load(io.BytesIO(lzma.decompress((HERE / "format_2.pt.xz").read_bytes())))

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")


def assert_gives(case, expected):
    torch.manual_seed(0)
    with torch.no_grad():
        torch.testing.assert_close(case(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FIRST)
def test_format_1(name):
    file, expected = FIRST[name]
    assert_gives(saved.load(file), expected)
    assert_gives(saved.load(saved.dump(saved.load(file))), expected)


@pytest.mark.parametrize("name", SECOND)
def test_format_2(name):
    file, expected = SECOND[name]
    assert_gives(saved.load(zlib.compress(file, 0)), expected)
