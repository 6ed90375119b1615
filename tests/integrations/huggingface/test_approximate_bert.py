import json
import re
import runpy
from pathlib import Path

import pytest

CONTEXT = "The lighthouse at Kråkenes was built in 1906. Its first keeper was Ingrid Moe."


def squad(context=CONTEXT, question="When was the lighthouse built?", answers=("1906",)):
    qas = [{"question": question, "answers": [{"text": text} for text in answers]}]
    return json.dumps({"data": [{"paragraphs": [{"context": context, "qas": qas}]}]})


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[3] / "examples" / "approximate_bert.py")


@pytest.mark.parametrize("letter", ["å", "a\N{COMBINING RING ABOVE}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_give_the_same_questions(example, tmp_path, encoding, letter):
    path = tmp_path / "data.json"
    path.write_text(squad().replace(r"\u00e5", letter), encoding)
    assert example["read_questions"](path) == [
        ("When was the lighthouse built?", CONTEXT, ["1906"])
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("", "is not JSON"),
        (squad()[:-5], "is not JSON"),
        ("{}", "the field 'data' is missing"),
        ("[1]", "not in SQuAD's format"),
        (squad(answers=[1906]), "question 1 has 1906 where text must be"),
        (squad(context=" "), "question 1 has ' ' where text must be"),
        (squad(answers=[]), "no question with an answer"),
    ],
)
def test_a_bad_file_gets_one_line(example, tmp_path, content, message):
    path = tmp_path / "data.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit, match=message) as stop:
        example["read_questions"](path)
    assert "data.json" in str(stop.value)
    assert "\n" not in str(stop.value)


def test_f1_counts_words_without_case_punctuation_or_articles(example):
    assert example["f1"]("The Keeper!", "a keeper") == 1
    assert example["f1"]("keeper Ingrid Moe", "Ingrid Moe") == pytest.approx(0.8)
    assert example["f1"]("", "1906") == 0


@pytest.mark.pretrained
def test_both_attentions_find_an_answer_past_the_first_window(
    example, tmp_path, monkeypatch, capsys
):
    path = tmp_path / "data.json"
    path.write_text(squad(context="Gulls nest on the cliffs, and fish swim below. " * 30 + CONTEXT))
    monkeypatch.setattr("sys.argv", ["approximate_bert.py", str(path), "--lengths", "8"])
    example["main"]()
    report = capsys.readouterr().out
    assert re.search(r"full\W+100\.0", report)
    assert re.search(r"improved-clustered\W+100\.0", report)
    assert " 8 tokens." in report
