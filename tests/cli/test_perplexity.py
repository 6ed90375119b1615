import re

import pytest
import torch
from models.helpers import encoder
from tokenizers import processors
from torch.nn.functional import cross_entropy

from fast_transformers.cli import main
from fast_transformers.models import LanguageModel

UNTIDY = "\n = Title = \n \n\tcafe\u0301\xa0!\x0c\u2028 the end  "


@pytest.fixture
def measured(command, tmp_path):
    """The loss and the count of tokens that are printed for a file."""

    def measure(data, *options):
        (tmp_path / "text").write_bytes(data)
        table = command("perplexity", tmp_path, tmp_path / "text", *options)
        loss, count = re.search(r"as loaded *\|[^|]*\| *(\S+) *\| *(\d+)", table).groups()
        return pytest.approx(float(loss), abs=1e-4), int(count)

    return measure


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (UNTIDY, "utf-8", "\n"),
        (UNTIDY, "utf-8-sig", "\r\n"),
        (UNTIDY, "utf-16", "\r"),
        (" \n\n ", "utf-8", "\n"),
        ("a \x1b[32mPASSED\x1b[0m\n" * 3, "utf-8", "\n"),
        ("a +AGEAYgBj- b\n" * 9, "ascii", "\n"),
        ("x ~{<:Ky2;S{#,NpJ)l6HK!#~} y", "ascii", "\n"),
    ],
)
def test_it_scores_the_files_own_characters(measured, tmp_path, text, encoding, newline):
    (model := LanguageModel(256, encoder()).eval()).save_pretrained(tmp_path)
    tokens = torch.tensor([list(text.encode())])
    expected = model.loss(tokens).item(), tokens.shape[1] - 1
    assert measured(text.replace("\n", newline).encode(encoding)) == expected


@pytest.mark.parametrize("context", [2, 7, 99])
@pytest.mark.parametrize("form", ["<end> $A", "<end> <end> $A <end>"])
def test_each_piece_starts_as_a_text_does(measured, tmp_path, tokenizer, form, context):
    text, model = "Some <end> of text.", LanguageModel.from_pretrained(tmp_path)
    tokens = torch.tensor([tokenizer.encode(x)[0] for x in text])
    frame = processors.TemplateProcessing(single=form, special_tokens=[("<end>", 256)])
    tokenizer.backend_tokenizer.post_processor = frame
    tokenizer.save_pretrained(tmp_path)
    opening = torch.full([form.split().index("$A")], 256)
    pieces = [torch.cat([opening, x]) for x in tokens.split(context - len(opening) + 1)]
    logits = torch.cat([model(x[None])[0, len(opening) - 1 : -1] for x in pieces])
    found = measured(text.encode(), "--context", context)
    assert found == (cross_entropy(logits, tokens).item(), len(text))
    found = measured(text.encode(), "--context", context, "--max-tokens", 9 + len(opening))
    assert found == (cross_entropy(logits[:9], tokens[:9]).item(), 9)


def test_a_text_with_nothing_to_predict(refusal, tmp_path, tokenizer):
    for text, cause in ("", "is empty"), ("a", "nothing to predict"):
        (tmp_path / "text").write_text(text)
        assert cause in refusal("perplexity", tmp_path, tmp_path / "text")


def test_the_encoding_can_be_named_and_is_shown(measured, tmp_path, capsys):
    LanguageModel(256, encoder()).save_pretrained(tmp_path)
    text = "Où êtes-vous allé cet été ?"
    assert main(["perplexity", str(tmp_path), __file__, "--max-tokens", "9"]) == 0
    assert "test_perplexity.py, read as utf-8\n" in capsys.readouterr().err
    loss, count = measured(text.encode())
    assert measured(text.encode("cp850"), "--encoding", "cp850") == (loss.expected, count)
