import math
import re

import pytest
import torch

from fast_transformers.attention_registry import RecurrentAttentionRegistry
from fast_transformers.backends import native, portable
from fast_transformers.cli import _demo, main
from fast_transformers.cli._arguments import DEMO_TYPES
from fast_transformers.cli._terminal import harmless
from fast_transformers.cli._text import python_manual

LINE = "The quick brown fox jumps over the lazy dog.\n"


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(_demo, "_SAMPLE_BYTES", 100)
    monkeypatch.setattr(_demo, "_TOKENS_PER_STEP", 256)
    path = tmp_path / "fox.txt"
    path.write_text(LINE * 40)
    return path


def scores(output):
    found = re.search(r"bits per byte: (\S+) \(unigram baseline: (\S+)\)", output)
    return float(found[1]), float(found[2])


def test_the_default_demo_beats_the_baseline_on_the_kernels_that_it_names(command, monkeypatch):
    monkeypatch.delattr(portable, "scan")
    output = command("demo", "--steps", 40)
    assert output.startswith(f"backend: native ({native.instruction_set()})\n")
    assert "causal-linear attention, context 2,048" in output
    speed = r"[\d,]+ tokens per second"
    assert re.fullmatch(f"trained at {speed}, generated at {speed}", output.splitlines()[-1])
    bits, baseline = scores(output)
    assert 1 < bits < baseline - 0.5


def test_the_sample_continues_the_text(command, text):
    assert f"\n\n{LINE * 2}" in command("demo", "--text", text, "--length", 64)


def test_every_type_with_a_recurrent_form_is_offered():
    built_in = {
        name
        for name in RecurrentAttentionRegistry.keys
        if RecurrentAttentionRegistry[name][0].__module__.startswith("fast_transformers.")
    }
    assert {*DEMO_TYPES, "linear"} == built_in


@pytest.mark.parametrize(
    "attention",
    [x if x == "full" else pytest.param(x, marks=pytest.mark.sweep) for x in DEMO_TYPES],
)
def test_every_type_learns(command, text, attention):
    output = command(
        "demo", "--text", text, "--attention", attention, "--length", 64, "--steps", 15
    )
    bits, baseline = scores(output)
    assert bits < baseline / 2


def test_the_seed_decides_the_result(command, text):
    def result(seed):
        output = command("demo", "--text", text, "--length", 8, "--steps", 2, "--seed", seed)
        return output.partition("held-out")[2].splitlines()[:-1]

    assert result(1) == result(1) != result(2)


def test_without_kernels_it_says_portable_and_why(command, text, monkeypatch):
    monkeypatch.setattr(native, "unavailable", lambda: "the demo's test says so")
    with pytest.warns(RuntimeWarning, match="the demo's test says so"):
        output = command("demo", "--text", text, "--length", 8, "--steps", 1)
    assert output.startswith("backend: portable\n")


@pytest.mark.parametrize("length", [1, 7, 33, 99, 500])
def test_each_held_out_byte_is_scored_once(length):
    bigram, text = torch.nn.Embedding(256, 256), torch.randint(256, (100,))
    nats = -bigram.weight.log_softmax(1)[text[:-1], text[1:]].mean().item()
    assert _demo.bits_per_byte(bigram, text.byte(), length) == pytest.approx(nats / math.log(2))


def test_the_baseline_uses_the_training_counts():
    training, held_out = torch.full((256,), 7).byte(), torch.tensor([0, 7, 9]).byte()
    expected = (math.log2(512 / 257) + math.log2(512)) / 2
    assert _demo.unigram_bits_per_byte(training, held_out) == pytest.approx(expected)


def test_the_held_out_part_is_not_trained_on():
    training, held_out = (bytes(x.tolist()) for x in _demo.split(python_manual(), 2048, ""))
    assert training + held_out == python_manual()
    paragraphs = [p for p in held_out.split(b"\n\n") if len(p) > 200]
    assert sum(p in training for p in paragraphs) < len(paragraphs) / 20


def test_the_shortest_text(command, refusal, text):
    text.write_text("x" * 72 + "\n")
    assert "too short: it has 73 bytes" in refusal("demo", "--text", text, "--length", 9)
    assert "bits per byte" in command("demo", "--text", text, "--length", 8)


def test_a_context_too_long_for_the_memory(capsys, text, monkeypatch):
    monkeypatch.setattr(_demo, "train", lambda *_: torch.empty(2**60))
    assert main(["demo", "--text", str(text), "--length", "64", "--steps", "1"]) == 1
    assert "try a --length below 64" in capsys.readouterr().err


def test_samples_cannot_command_a_terminal():
    raw = "\x1b[2J\r\x9b\u202e[red]é\n\tx"
    assert harmless(raw, kept="\n\t") == "\\x1b[2J\\r\\x9b\\u202e[red]é\n\tx"
