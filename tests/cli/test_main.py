import os
import signal

import pytest
import torch

from fast_transformers.backends import native, triton
from fast_transformers.backends.native import _library


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required"),
        ("train", "invalid choice"),
        ("demo --steps 0", "--steps: '0' is not a whole number from 1"),
        ("demo --length -5", "--length: '-5'"),
        ("demo --length 1.5", "--length: '1.5'"),
        ("demo --length 99999999", "Python's manual is too short"),
        (f"demo --seed {2**64}", "--seed"),
        ("demo --device gpu", "--device is 'gpu', but torch finds only cpu"),
        ("demo --device meta", "--device is 'meta'"),
        ("demo --device cuda:99", "--device is 'cuda:99'"),
        ("demo --attention linear", "causal-linear"),
        ("demo --attention \x1b[2J", "--attention"),
        ("bench --lengths 64 x", "--lengths: 'x'"),
        ("bench --heads 0", "--heads"),
        ("bench --time-limit nan", "--time-limit"),
        ("bench --dtype int8", "bfloat16"),
        ("bench --device tpu", "--device is 'tpu'"),
        ("bench --types lineer", "Did you mean 'linear'?"),
        ("bench --types delta", "add --causal"),
        ("bench --types linear --causal", "linear attention cannot be causal"),
        ("bench --types clustered --causal", "clustered attention cannot be causal"),
    ],
)
def test_bad_arguments(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


@pytest.mark.parametrize("name", ["demo", "generate", "bench", "info"])
def test_help(command, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        command(name, "--help")
    assert f"usage: fast-transformers {name}" in capsys.readouterr().out


def test_info(command, threads):
    threads(3)
    lines = command("info").splitlines()
    assert f"torch: {torch.__version__}" in lines
    assert "threads: 3" in lines
    assert f"backend: native ({native.instruction_set()})" in lines


def test_info_says_why_a_back_end_is_unavailable(command, monkeypatch):
    monkeypatch.setattr(native, "unavailable", lambda: "no compiler")
    monkeypatch.setattr(triton, "unavailable", lambda: "no GPU")
    assert command("info").splitlines()[-4:] == [
        "backend: portable",
        "portable: available",
        "native: unavailable, because no compiler",
        "triton: unavailable, because no GPU",
    ]


@pytest.mark.parametrize("name", ["demo", "bench", "info"])
def test_a_misspelt_instruction_set(refusal, monkeypatch, name):
    monkeypatch.setenv("FAST_TRANSFORMERS_ISA", "avx")
    monkeypatch.setattr(native, "_unavailable", native._unavailable.__wrapped__)
    monkeypatch.setattr(_library, "active", _library.active.__wrapped__)
    assert "FAST_TRANSFORMERS_ISA is 'avx'" in refusal(name)


@pytest.mark.parametrize("argument", ["info", "--help"])
def test_a_closed_pipe(start, argument):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(argument, stdout=writer, PYTHONUNBUFFERED="")
    os.close(writer)
    assert process.communicate(timeout=300)[1] == b""
    assert process.returncode == 141


def test_an_ascii_terminal_and_ctrl_c(start, tmp_path):
    path = tmp_path / "été.txt"
    path.write_text("word " * 1000)
    process = start("demo", "--text", path, "--steps", 10**6, PYTHONIOENCODING="ascii")
    lines = [process.stdout.readline() for _ in range(4)]
    assert b"\\xe9t\\xe9.txt" in lines[1]
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=300)[1] == b""
    assert process.returncode == 130
