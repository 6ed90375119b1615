import pytest
from models.helpers import small_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fast_transformers.models import LanguageModel


def test_a_hybrid_is_fitted_measured_and_saved(example, tmp_path):
    core = Tokenizer(models.WordLevel({str(i): i for i in range(50)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    small_model("full", rotary=True, causal=True).save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(str(i * i % 47) for i in range(600)), "utf-8-sig")
    command = [str(tmp_path / "text"), "--model", str(tmp_path), "--layers", "0", "--steps", "60"]
    rows = example.main([*command, "--length", "32", "--folder", str(tmp_path / "hybrid")])
    original, swapped, fitted = ([*map(float, row[1:3])] for row in rows)
    assert abs(fitted[0] - original[0]) < abs(swapped[0] - original[0])
    assert fitted[1] < original[1]
    layers = LanguageModel.from_pretrained(tmp_path / "hybrid").encoder.layers
    assert type(layers[0].attention.inner_attention).__name__ == "GatedDeltaNetAttention"
    with pytest.raises(SystemExit):
        example.main(command)  # The text is too short for the usual length.
