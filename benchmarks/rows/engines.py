"""Published models after `quantize(model)`, against the engines that people export them to.

The first run downloads and converts them. With `exact`, a side gives what its quality is judged by.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import traffic
from engine_peers import (
    Encoder,
    Generator,
    ctranslate2_t5,
    ctranslate2_whisper,
    onnx_runtime,
    open_vino,
)
from llama_cpp_peer import stored_q8_0
from stored import remembered
from torch import Tensor
from torch.nn.functional import cosine_similarity
from traffic import MINILM, QUESTIONS, ROBERTA, Batch, pretrained
from works import XQUAD, Row, Work

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-360M-Instruct", "openai/whisper-base"
_CLASSES = {SMOLLM2: "AutoModelForCausalLM", WHISPER: "AutoModelForSpeechSeq2Seq"}


def _model(name: str, treatment: str | None, skip_padding: bool = False) -> Any:
    import fast_transformers

    kind = "AutoModelForSeq2SeqLM" if "t5" in name else _CLASSES.get(name, "AutoModel")
    model = pretrained(name, kind)
    if treatment:
        getattr(fast_transformers, treatment)(model, skip_padding=skip_padding)
    return model


@cache
def _once(load: Callable[..., Any], *arguments: Any) -> Any:
    """A process sets its side up twice, and loads it once."""
    return load(*arguments)


# Encoders.


def _forward(name: str, treatment: str | None, skip_padding: bool = False) -> Encoder:
    model = _model(name, treatment, skip_padding)
    return torch.no_grad()(lambda batch: model(**batch).last_hidden_state)


def _open_vino(name: str, inputs: Callable[[str], list[Batch]]) -> Encoder:
    return open_vino(name, *inputs(name))


def _encoding(inputs: Any, load: Any, name: str, *options: Any, exact: bool) -> Work:
    encode, batches = _once(load, name, *options), inputs(name)
    if not exact:
        return lambda: list(map(encode, batches))
    return lambda: [
        states[real.bool()]
        for batch in batches
        for states, real in zip(encode(batch), batch["attention_mask"], strict=True)
    ]


def _error(inputs: Any, name: str, results: Sequence[Any]) -> str:
    """Of the real tokens' last states, and of each text's mean of them."""
    exactly = partial(_encoding, inputs, _forward, name, None, exact=True)
    expected = remembered(f"{name}.{inputs.__name__}.float32", lambda: exactly()())
    found = list(map(torch.from_numpy, results))
    error = (torch.cat(found) - torch.cat(expected)).norm() / torch.cat(expected).norm()
    means = (torch.stack([x.mean(0) for x in texts]) for texts in (found, expected))
    return f"error {error:.2g}, least cosine {cosine_similarity(*means).min():.5f}"


def _encoder_row(
    title: str, inputs: Any, name: str, ours: tuple[Any, ...], peer: str, load: Any, *options: Any
) -> Row:
    return Row(
        f"engines {title}",
        partial(_encoding, inputs, _forward, name, *ours),
        {peer: partial(_encoding, inputs, load, name, *options)},
        same_result=False,
        quality=partial(_error, inputs, name),
    )


def _questions_row(title: str, name: str, int8: bool) -> Row:
    ours, precision = ("quantize", "int8") if int8 else ("accelerate", "float32")
    title = f"{title}, {QUESTIONS} questions one at a time, {precision}"
    peer = f"onnxruntime, {precision}", onnx_runtime, int8
    return _encoder_row(title, traffic.questions, name, (ours,), *peer)


def _batch_row(title: str, name: str, inputs: Any, skip_padding: bool = False) -> Row:
    peer = "OpenVINO, int8", _open_vino, inputs
    return _encoder_row(title, inputs, name, ("quantize", skip_padding), *peer)


# Generation.


def _generate(name: str, treatment: str | None) -> Generator:
    model = _model(name, treatment)
    options = {"language": "en", "task": "transcribe"} if name == WHISPER else {}
    if name == SMOLLM2:  # Like its peer, it goes on after the end of a text.
        model.generation_config.eos_token_id = None

    def generate(batch: Batch, beams: int, count: int) -> Tensor:
        lengths = {"min_new_tokens": None if name == SMOLLM2 else count, "max_new_tokens": count}
        tokens = model.generate(**batch, **options, **lengths, num_beams=beams, do_sample=False)
        # Whisper leaves its prompt out, and T5's is one token.
        start = {WHISPER: 0, SMOLLM2: next(iter(batch.values())).shape[1]}.get(name, 1)
        return tokens[:, start:]

    return generate


def _llama_cpp(name: str) -> Generator:
    generate = stored_q8_0(name)
    return lambda x, _, count: torch.tensor([generate(y, count) for y in x["input_ids"].tolist()])


def _generating(job: tuple[Any, ...], load: Any, *options: Any, exact: bool) -> Work:
    name, inputs, texts, beams, count = job
    generate = _once(load, name, *options)
    batch = {key: x if exact else x[:texts] for key, x in inputs(name).items()}

    def work() -> list[Tensor]:
        tokens = generate(batch, beams, count)
        if tokens.shape[1] != count:
            raise RuntimeError(f"{name} wrote {tokens.shape[1]} tokens instead of {count}.")
        return list(tokens)

    return work


def _in_float32(job: tuple[Any, ...]) -> list[Tensor]:
    name, _, _, beams, _ = job
    exactly = partial(_generating, job, _generate, None, exact=True)
    return remembered(f"{name}.{beams}-beams.float32", lambda: exactly()())


def _tokens_kept(job: tuple[Any, ...], results: Sequence[Any]) -> str:
    """The share of float32's tokens that a side writes too, in runs that keep their order."""
    expected, kept = _in_float32(job), 0
    for ours, theirs in zip(results, expected, strict=True):
        matcher = SequenceMatcher(None, ours.tolist(), theirs.tolist(), autojunk=False)
        kept += sum(run.size for run in matcher.get_matching_blocks())
    total = sum(map(len, expected))
    return f"{kept / total:.0%} of {total} tokens kept"


def _generation_row(peer: str, load: Any, title: str, *job: Any) -> Row:
    """A job is the model's name, its inputs, and the numbers of texts, beams and new tokens."""
    return Row(
        f"engines {title}",
        partial(_generating, job, _generate, "quantize"),
        {peer: partial(_generating, job, load)},
        same_result=False,
        quality=partial(_tokens_kept, job),
    )


_CONTINUING = SMOLLM2, traffic.to_continue, 1, 1, 64


@torch.no_grad()
def _chosen_by_float32(results: Sequence[Any]) -> str:
    """Each token is judged after the side's own text: free texts part for good at any near tie."""
    prompts = traffic.to_continue(SMOLLM2)["input_ids"]
    new = torch.stack(list(map(torch.from_numpy, results))).long()
    texts = torch.cat([prompts, new[:, :-1]], 1)
    logits = _once(_model, SMOLLM2, None)(texts, logits_to_keep=new.shape[1]).logits
    return f"{(logits.argmax(2) == new).float().mean():.1%} of {new.numel()} choices kept"


def _stepping(size: int, *, exact: bool) -> Work:
    """A step of `size` tokens after 72, and taking it back, as prompt lookup does.

    With `exact`, the likeliest token after each of float32's, read in steps of that size.
    """
    model = _once(_model, SMOLLM2, "quantize")
    prompt = traffic.to_continue(SMOLLM2)["input_ids"][0]
    text = torch.cat([prompt, _in_float32(_CONTINUING)[0]])[None]
    start = len(prompt) - 1 if exact else 72
    with torch.no_grad():
        past = model(text[:, :start], use_cache=True).cache

    @torch.no_grad()
    def step(tokens: Tensor) -> Tensor:
        return model(tokens, cache=past, use_cache=True).logits[0]

    def step_and_back() -> list[Tensor]:
        logits = step(text[:, start : start + size])
        past.crop(-size)
        return [logits]

    if exact:
        return lambda: [torch.cat([step(x).argmax(1) for x in text[:, start:-1].split(size, 1)])]
    return step_and_back


def _choices_kept(results: Sequence[Any]) -> str:
    same = torch.from_numpy(results[0]) == _in_float32(_CONTINUING)[0]
    return f"{same.float().mean():.0%} of {len(same)} choices kept"


_ENCODERS = {"MiniLM": MINILM, "RoBERTa-base": ROBERTA}
_T5 = {  # The model, texts and beams.
    "flan-t5-small, greedy": ("google/flan-t5-small", 1, 1),
    "flan-t5-base, 4 beams": ("google/flan-t5-base", 1, 4),
    "t5-small, 8 texts, 4 beams": ("google-t5/t5-small", 8, 4),
}
_t5_row = partial(_generation_row, "CTranslate2, int8", ctranslate2_t5)
_whisper_row = partial(_generation_row, "CTranslate2, int8", ctranslate2_whisper)
_SMOLLM2_ROW = _generation_row(
    "llama.cpp, Q8_0", _llama_cpp, "SmolLM2-360M, 64 tokens", *_CONTINUING
)
ROWS = [
    *(_questions_row(*pair, int8) for int8 in (True, False) for pair in _ENCODERS.items()),
    *(_batch_row(f"{x}, 16 × 128", name, traffic.full_batch) for x, name in _ENCODERS.items()),
    _batch_row("MiniLM, a padded batch of 32, skip_padding", MINILM, traffic.padded_batch, True),
    *(
        _t5_row(f"{title}, 160 tokens in, 48 out", name, traffic.to_summarize, texts, beams, 48)
        for title, (name, texts, beams) in _T5.items()
    ),
    *(
        _whisper_row(f"whisper-base, {title}, 30 s, 96 tokens", WHISPER, traffic.speech, 1, n, 96)
        for title, n in (("greedy", 1), ("5 beams", 5))
        if shutil.which("espeak-ng")
    ),
    _SMOLLM2_ROW._replace(quality=_chosen_by_float32),
    Row(
        "engines SmolLM2-360M, a step of 8 tokens",
        partial(_stepping, 8),
        {"ours, a step of 1": partial(_stepping, 1)},
        same_result=False,
        quality=_choices_kept,
    ),
]
if XQUAD not in os.environ or find_spec("transformers") is None:
    ROWS = []
