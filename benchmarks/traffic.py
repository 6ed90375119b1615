"""Published models, and what people ask of them. All texts are XQuAD's."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, wraps
from random import Random
from typing import Any

import torch
from stored import remembered
from torch import Tensor
from works import xquad

MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
QUESTIONS = 100
Batch = dict[str, Tensor]


def pretrained(name: str, kind: str = "AutoModel", **options: Any) -> Any:
    """In float32."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)


@cache
def tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def _kept(make: Callable[[str], Any]) -> Callable[[str], Any]:
    """So that a peer's process need not load transformers."""
    return wraps(make)(lambda name: remembered(f"{name}.{make.__name__}", lambda: make(name)))


def _batch(name: str, texts: list[str], longest: int) -> Batch:
    options = {"padding": True, "truncation": True, "max_length": longest, "return_tensors": "pt"}
    return dict(tokenizer(name)(texts, **options))


def _paragraphs() -> list[str]:
    """Shuffled, and each of 160 tokens or more."""
    texts = [x["context"] for x in xquad() if len(x["context"].split()) >= 140]
    return Random(0).sample(texts, len(texts))


def mixed_texts() -> list[str]:
    """Each paragraph and its first question, shuffled."""
    texts = [text for x in xquad() for text in (x["context"], x["qas"][0]["question"])]
    Random(0).shuffle(texts)
    return texts


@_kept
def questions(name: str) -> list[Batch]:
    texts = [one["question"] for x in xquad() for one in x["qas"]]
    return [_batch(name, [text], 512) for text in Random(0).sample(texts, QUESTIONS)]


@_kept
def full_batch(name: str) -> list[Batch]:
    return [_batch(name, _paragraphs()[:16], 128)]


@_kept
def padded_batch(name: str) -> list[Batch]:
    return [_batch(name, mixed_texts()[:32], 256)]


@_kept
def calibration(name: str) -> list[Batch]:
    """64 texts that are in neither batch."""
    timed = {*_paragraphs()[:16], *mixed_texts()[:32]}
    return [_batch(name, [text], 128) for text in [x for x in mixed_texts() if x not in timed][:64]]


@_kept
def to_summarize(name: str) -> Batch:
    """8 texts of 160 tokens."""
    return _batch(name, [f"summarize: {text}" for text in _paragraphs()[:8]], 160)


@_kept
def to_continue(name: str) -> Batch:
    """4 beginnings of 16 tokens."""
    return _batch(name, _paragraphs()[:4], 16)


@_kept
def speech(name: str) -> Batch:
    """Whisper's features for 2 paragraphs, of which espeak-ng reads the first 30 seconds."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor

    extract, sounds = AutoFeatureExtractor.from_pretrained(name), []
    with tempfile.TemporaryDirectory() as folder:
        for text in _paragraphs()[:2]:
            command = "espeak-ng", "-v", "en-us", "-s", "190", "--stdin", "-w", f"{folder}/x.wav"
            subprocess.run(command, input=text.encode(), check=True)
            rate, samples = wavfile.read(f"{folder}/x.wav")
            sounds.append(resample_poly(samples / 2**15, extract.sampling_rate, rate))
    return dict(extract(sounds, sampling_rate=extract.sampling_rate, return_tensors="pt"))
