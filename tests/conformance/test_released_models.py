"""What release 787a706 pickled still opens and runs. See make_released_models.py."""

from pathlib import Path

import pytest
import torch
from conformance import saved_models as saved

CASES = torch.load(Path(__file__).with_name("released_models.pt"), weights_only=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:.*not strictly causal")
def test_it_gives_what_it_gave(name):
    file, expected = CASES[name]
    for case in saved.load(file), saved.load(saved.dump(saved.load(file))):
        with torch.no_grad():
            torch.testing.assert_close(case(), expected, atol=1e-4, rtol=1e-4)
