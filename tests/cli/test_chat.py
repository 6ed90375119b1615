import io
import sys

import pytest
from models.helpers import encoder

from fast_transformers.cli import _chat, main
from fast_transformers.models import LanguageModel, _readers

TURNS = "{% for m in messages %}{{m.role}}:BEFORE{{m.content}};{% endfor %}assistant:OPENING"
TEMPLATES = {
    "keeps everything": ("", ""),
    "drops the opening": ("", "[think][/think]"),
    "marks the last question": ("{% if loop.last %}[now]{% endif %}", ""),
    "spares the last answer": ("{% if loop.revindex == 2 < loop.index %}[a]{% endif %}", "[a]"),
}
SYSTEM = "Be brief. " * 30


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("types", ["full", ["gated-deltanet", "full"], ["local", "full"]], ids=str)
def test_a_conversation_is_read_once(command, tmp_path, tokenizer, monkeypatch, types, template):
    LanguageModel(257, encoder(types, rotary=True)).save_pretrained(tmp_path)
    before, opening = TEMPLATES[template]
    tokenizer.chat_template = TURNS.replace("BEFORE", before).replace("OPENING", opening)
    tokenizer.save_pretrained(tmp_path)
    read, pairwise = [], _readers.pairwise
    monkeypatch.setattr(_readers, "pairwise", lambda x: read.append(x[-1] - x[0]) or pairwise(x))

    def talk():
        monkeypatch.setattr(sys, "stdin", io.StringIO("Why?\nWhy?\r\nWhy?\r" * 2))
        return command("chat", tmp_path, "--system", SYSTEM, "--max-new-tokens", 3)

    cached = talk()
    assert len(read) == 6 and read[0] > len(SYSTEM) and max(read[1:]) < 90
    monkeypatch.setattr(_chat.PromptCache, "_expect", lambda cache, _: cache.clear())
    assert talk() == cached and min(read[6:]) > len(SYSTEM)


@pytest.mark.parametrize(("answer", "is_cut"), [("okay", True), ("yes<end>", False)])
def test_it_says_when_an_answer_is_cut_off(
    tmp_path, capsys, tokenizer, answering, monkeypatch, answer, is_cut
):
    asked = answering(tokenizer.encode(answer))
    monkeypatch.setattr(sys, "stdin", io.StringIO(" \n    indented \r\n"))
    assert main(["chat", str(tmp_path), "--max-new-tokens", "4"]) == 0
    assert capsys.readouterr().err.count("cut off at 4 tokens") == is_cut
    assert tokenizer.decode(asked["prompts"][0]) == "user:    indented ;answer:"
