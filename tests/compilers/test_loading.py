"""Models are built without memory on the meta device, and filled from a safetensors file."""

import pytest
import torch
from compilers.stacks import any_encoder
from model_helpers import WIDTH
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.feature_maps import Favor
from fast_transformers.masking import LengthMask

pytestmark = pytest.mark.filterwarnings("ignore:.*not strictly causal")

SPECIAL = {
    "conditional-full": {"name": "conditional-full:delta", "length_limit": 2},
    "favor": {"name": "linear", "feature_map": Favor.factory(deterministic_eval=True)},
}
every_type = pytest.mark.parametrize("name", dict.fromkeys([*AttentionRegistry.keys, *SPECIAL]))


def build(name):
    return any_encoder(**SPECIAL.get(name, {"name": name}))


@every_type
def test_a_meta_model_gives_shapes(name):
    with torch.device("meta"):
        model, x = build(name), torch.empty(2, 5, WIDTH)
        y = model(x, length_mask=LengthMask([5, 3], 5))
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert (y.shape, y.is_meta) == (x.shape, True)


@every_type
@pytest.mark.parametrize("assign", [True, False])
def test_a_meta_model_loads_safetensors(name, assign, tmp_path):
    saved, x = build(name), torch.randn(2, 5, WIDTH)
    saved(x)  # Draws the random features.
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded = build(name)
    loaded = loaded if assign else loaded.to_empty(device="cpu")
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=assign)
    results = []
    for model in (saved, loaded):
        torch.manual_seed(1)
        results.append(model(x))
    assert_close(*results)
