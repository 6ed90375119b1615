from pathlib import Path

import pytest

from fast_transformers.models import LanguageModel

DOCUMENTS = ["Café au lait.", "Tea for two,\nand two for tea."]


def test_it_learns_each_document_up_to_its_end(example, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("\n \n".join(DOCUMENTS), encoding="utf-8-sig", newline="\r\n")
    example.main([str(text), "--folder", str(tmp_path / "model"), "--steps", "50"])
    samples = capsys.readouterr().out.splitlines()[1:]
    assert len(samples) == 3 and set(samples) <= set(map(repr, DOCUMENTS))
    model = LanguageModel.from_pretrained(tmp_path / "model")
    rests = model.generate([b"\0C", b"\0Tea"], stop_tokens=model.stop_tokens)
    assert list(map(bytes, rests)) == ["afé au lait.\0".encode(), b" for two,\nand two for tea.\0"]


@pytest.mark.parametrize("content", [b" \n", b"caf\xe9", "text".encode("utf-16-le")])
def test_other_files_are_refused(example, tmp_path, capsys, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "text")])
    assert "UTF-8" in capsys.readouterr().err


def test_it_is_short(example):
    assert len(Path(example.__file__).read_text(encoding="utf-8").splitlines()) < 60
