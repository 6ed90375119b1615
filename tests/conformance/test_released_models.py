"""What the releases stored still opens and runs. See the make_*.py files."""

import io
import lzma
import zlib
from pathlib import Path

import pytest
import torch
from conformance import saved_models as saved

from fast_transformers import quantize

HERE = Path(__file__).parent
FIRST = torch.load(HERE / "released_models.pt", weights_only=True)
SECOND, THIRD = (
    torch.load(io.BytesIO(lzma.decompress((HERE / f"format_{x}.pt.xz").read_bytes())))
    for x in (2, 3)
)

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


@pytest.mark.parametrize("name", THIRD)
def test_format_3(name):
    file, expected = THIRD[name]
    assert_gives(saved.load(zlib.compress(file, 0)), expected)


@pytest.mark.parametrize("name", [x for x in THIRD if x.startswith("int8")])
def test_format_3_in_int8_once_this_release_has_pickled_it(name):
    file, expected = THIRD[name]
    assert_gives(saved.load(saved.dump(saved.load(zlib.compress(file, 0)))), expected)


def test_an_int8_pickle_of_format_3_can_be_saved(tmp_path):
    case = saved.load(zlib.compress(THIRD["int8 gpt2"][0], 0))
    call, model = case.args
    with pytest.raises(RuntimeError, match=r"Call quantize\(model\) once more"):
        model.save_pretrained(tmp_path)
    quantize(model)
    model.save_pretrained(tmp_path)
    assert_gives(lambda: call(type(model).from_pretrained(tmp_path)), THIRD["int8 gpt2"][1][0])
