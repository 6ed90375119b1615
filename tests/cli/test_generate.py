import io
import random
import re
import sys

import pytest
import torch
from models.helpers import encoder, small_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fast_transformers._support.int8_mark import is_marked
from fast_transformers.cli import _model, main
from fast_transformers.cli._tokenizer import PublishedTokenizer
from fast_transformers.models import LanguageModel, PromptCache

ANSWER = "é\N{NO-BREAK SPACE}日本\t😀\x1b[2J\n."


def saved(folder, vocab_size=256):
    model = LanguageModel(vocab_size, encoder())
    model.save_pretrained(folder)
    return model


def test_it_prints_the_models_tokens_and_their_speed(tmp_path, capsys, tokenizer):
    model = LanguageModel.from_pretrained(tmp_path)
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    weight = model.head.weight.data
    weight[~torch.isin(torch.arange(257), torch.tensor(letters))] = 0
    model.save_pretrained(tmp_path)
    assert main(["generate", str(tmp_path), "Hi", "--max-new-tokens", "9"]) == 0
    output, report = capsys.readouterr()
    (expected,) = model.generate([tokenizer.encode("user:Hi;answer:")], 9)
    assert output == f"{tokenizer.decode(expected)}\n"
    pattern = r"prompt: 15 tokens in \S+ s; generated: 9 tokens, [\d,.]+ tokens per second\n"
    assert re.fullmatch(pattern, report)


@pytest.mark.parametrize(
    ("options", "prompt"),
    [(["--system", "Be brief"], "system:Be brief;user:Hi;answer:"), (["--raw"], "Hi")],
)
def test_the_template_and_characters_that_span_tokens(
    command, tmp_path, tokenizer, answering, options, prompt
):
    asked = answering(tokenizer.encode(f"{ANSWER}<end>"))
    assert command("generate", tmp_path, "Hi", *options) == ANSWER + "\n"
    assert asked["prompts"] == [tokenizer.encode(prompt)] and asked["stop_tokens"] == {256}


def test_a_model_of_bytes_needs_no_tokenizer(command, tmp_path, answering):
    saved(tmp_path)
    asked = answering(ANSWER.encode())
    assert command("generate", tmp_path, "é") == ANSWER + "\n"
    assert asked["prompts"] == [[0xC3, 0xA9]]


def test_a_terminal_gets_no_control_codes(command, tmp_path, answering, monkeypatch):
    saved(tmp_path), answering(ANSWER.encode())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True, raising=False)
    assert command("generate", tmp_path, "a") == ANSWER.replace("\x1b", "\\x1b") + "\n"


@pytest.mark.parametrize("fallback", [False, True])
def test_the_pieces_make_what_the_tokenizer_decodes(tmp_path, tokenizer, fallback):
    if fallback:  # As in Llama 2: one bad byte spoils its whole run, and spaces are tidied.
        words = [f"<0x{i:02X}>" for i in range(256)] + ["▁", "▁.", "▁n", "'t", "a"] * 8
        core = Tokenizer(models.BPE({x: i for i, x in enumerate(dict.fromkeys(words))}, []))
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, clean_up_tokenization_spaces=True
        )
        tokenizer.save_pretrained(tmp_path)
    ours, draw = PublishedTokenizer(str(tmp_path)), random.Random(0)
    likely = [*"é日😀".encode(), 0xFF, *range(250, len(tokenizer))]
    for _ in range(100):
        tokens = [draw.choice([draw.randrange(256), *likely]) for _ in range(8)]
        assert "".join(ours.pieces(tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("prompt", "new", "expected"),
    [
        ("a", ["▁a", "a"], " aa"),
        ("a" + "<s>" * 70, ["▁a"], " a"),
        ("<s>", ["▁a"], "a"),  # The text starts here.
        ("a" + "日" * 9, ["<0xC3>", "<0xA9>", "▁a"], "é a"),
        ("a a a a a a a a a a ", ["▁", "▁a"], "  a"),
    ],
)
def test_a_continued_text_keeps_its_first_space(
    command, tmp_path, answering, prompt, new, expected
):
    words = [*(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "▁a", "<s>"]
    core = Tokenizer(
        models.BPE({x: i for i, x in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    saved(tmp_path, len(words))
    made = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    made.save_pretrained(tmp_path)
    answering(list(map(words.index, new)))
    assert command("generate", tmp_path, prompt) == expected + "\n"
    made.chat_template = "{{messages[0].content}}"
    made.save_pretrained(tmp_path)
    assert command("generate", tmp_path, prompt, "--raw") == expected + "\n"
    assert command("generate", tmp_path, prompt) == expected.removeprefix(" ") + "\n"


def test_seeds(command, tmp_path):
    def text(*options):
        return command("generate", tmp_path, "a", "--max-new-tokens", 12, "--top-k", 99, *options)

    saved(tmp_path)
    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text() != text()
    assert text("--temperature", 0) == text("--temperature", 0)


def test_refusals(refusal, tmp_path):
    assert "has no config.json" in refusal("generate", tmp_path, "a")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "model_type in the config is 'bert'" in refusal("generate", tmp_path, "a")
    (tmp_path / "config.json").unlink()
    saved(tmp_path, 9)
    assert "has no tokenizer" in refusal("generate", tmp_path, "a")
    saved(tmp_path)
    assert "PROMPT is empty" in refusal("generate", tmp_path, "")
    assert "PROMPT: it has bytes" in refusal("generate", tmp_path, "\udcff")
    assert "--system needs" in refusal("generate", tmp_path, "a", "--system", "b")
    assert "--top-p: '2'" in refusal("generate", tmp_path, "a", "--top-p", 2)
    assert "--temperature: 'inf'" in refusal("generate", tmp_path, "a", "--temperature", "inf")
    (tmp_path / "tokenizer.json").write_text("{")
    assert "cannot read the tokenizer" in refusal("generate", tmp_path, "a")


@pytest.mark.pretrained
def test_smollm2_answers(command):
    question = "What is the capital of France?"
    answer = command("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", question)
    assert "Paris" in answer and "<|im_end|>" not in answer


def test_a_chat_keeps_its_turns_and_its_cache(tmp_path, capsys, tokenizer, answering, monkeypatch):
    asked = answering(tokenizer.encode("ok"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffhi\r\n\nmore\n"))
    assert main(["chat", str(tmp_path), "--system", "s", "--quantize"]) == 0
    assert capsys.readouterr().out == "ok\nok\n"
    assert (
        tokenizer.decode(asked["prompts"][0]) == "system:s;user:hi;assistant:ok;user:more;answer:"
    )
    assert isinstance(asked["cache"], PromptCache)


def test_perplexity_predicts_each_token_once_with_each_type(tmp_path, capsys):
    model, text = saved(tmp_path / "model").eval(), "Some text, and a little more of it.\n"
    (tmp_path / "text").write_text(text, encoding="utf-16")
    command = ["perplexity", str(tmp_path / "model"), str(tmp_path / "text"), "--context", "20"]
    assert main([*command, "--attention", "local", "full", "--local-context", "2"]) == 0
    tokens = torch.tensor(list(text.encode()))
    logits = torch.cat([model(x[None])[0] for x in tokens[:-1].split(20)])
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:]).exp().item()
    found = dict(re.findall(r"\| (\w+) +\| ([\d.]+)", capsys.readouterr().out))
    assert float(found["full"]) == pytest.approx(expected, rel=1e-5) != float(found["local"])
    assert main([*command, "--attention", "ful"]) == 2
    assert main(["chat", str(tmp_path / "model")]) == 1
    assert "no chat template" in capsys.readouterr().err


def test_quantize_attention_reaches_the_model(tmp_path, tokenizer, monkeypatch):
    small_model(["full"]).save_pretrained(tmp_path)
    monkeypatch.setattr(_model, "find_tokenizer", lambda *_: tokenizer)
    model, _ = _model.load(str(tmp_path), None, "cpu", False, quantize_attention=True)
    assert is_marked(model) and is_marked(model.encoder.layers[0].attention.inner_attention)
