"""What the approximations cost real models: other types of attention on long texts, and int8."""

import argparse
import copy
import random
import re
import string
import time
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import transformers
from lora import SMOLLM2_360M, TOKENS, adapted, optimizer_for, step
from machine import print_table
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div
from torch.nn.utils import parameters_to_vector
from works import SMOLLM2, xquad

from fast_transformers import accelerate, quantize, swap_attention
from fast_transformers._support.int8_mark import multiplying_caches
from fast_transformers.models import LanguageModel
from fast_transformers.models._readers import _empty_int8_state
from fast_transformers.utils import to_recurrent

Lines = Iterator[list[str]]
START, LENGTH = 400_000, 8192  # In characters, and in tokens.
STREAMING = {"local_context": 4096, "global_tokens": 4}
PREDICTORS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    SMOLLM2,
    SMOLLM2_360M,
    "google/flan-t5-small",
    "openai/whisper-tiny",
]
TYPES: list[tuple[str, dict[str, int]]] = [
    ("full", {}),
    *(("block-sparse", {"n_blocks": n}) for n in (32, 20, 8)),
    *(("local", {"local_context": n, "global_tokens": 4}) for n in (4096, 2048)),
    ("local", {"local_context": 2048}),
    ("causal-linear", {}),
]


def _smollm2(args: Any, **options: Any) -> tuple[LanguageModel, Any, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = args.text.read_text(encoding="utf-8")[START : START + 100_000]
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    return LanguageModel.from_pretrained(args.model, **options), tokenizer, tokens


def _label(name: str, options: dict[str, int]) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in options.items())])


def types(args: Any) -> Lines:
    """Perplexity, and the time to the first token after the text."""
    (model, _, tokens), points = _smollm2(args), []
    text = tokens[None, :LENGTH]
    model.generate(text[:, :2048], 1)  # The first call also maps memory.
    for name, options in TYPES:
        swap_attention(model, name, **options)
        start = time.perf_counter()
        model.generate(text, 1)
        taken = time.perf_counter() - start
        perplexity = model.loss(text).exp().item()
        points.append((name, options, taken, perplexity))
        yield [
            _label(name, options),
            f"perplexity {perplexity:.2f}, {taken:.1f} s, {points[0][2] / taken:.2f}×",
        ]
    if args.plot:
        _plot(points, args.plot)


def _plot(points: list[Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    far, near = figure.subplots(2, sharex=True, height_ratios=[1, 3])
    far.set(yscale="log", title=f"SmolLM2-135M with its attention swapped, on {LENGTH:,} tokens")
    near.set(xlabel="Seconds to read the text", ylabel="Perplexity")
    series: dict[str, list[Any]] = {}
    for name, options, *point in points:
        label = f"{name} with 4 global tokens" if "global_tokens" in options else name
        series.setdefault(label, []).append((*point, next(iter(options.values()), "")))
    for i, (label, found) in enumerate(series.items()):
        axes = far if found[0][1] > 2 * points[0][3] else near
        axes.plot(*list(zip(*found, strict=True))[:2], "o-", color=f"C{i}", label=label)
        for x, y, size in found:
            axes.annotate(size, (x, y), xytext=(5, 4), textcoords="offset points")
    for axes in far, near:
        axes.margins(0.15)
        axes.legend()
    figure.savefig(path, dpi=110)


def _keys_found(model: LanguageModel, tokenizer: Any, tokens: Tensor) -> str:
    found = 0
    for depth in range(10):
        key = str(random.Random(depth).randrange(10_000, 100_000))
        needle = tokenizer.encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        question = tokenizer.encode("\nWhat is the pass key? The pass key is")
        hay = tokens[: 4096 - len(needle) - len(question)].tolist()
        place = int(len(hay) * (depth + 0.5) / 10)
        (answer,) = model.generate([hay[:place] + needle + hay[place:] + question], 8)
        found += key in tokenizer.decode(answer)
    return f"found at {found} of 10 depths"


def pass_key(args: Any) -> Lines:
    model, tokenizer, tokens = _smollm2(args)
    for name in "full", "block-sparse":
        swap_attention(model, name)
        yield [f"{name}, a pass key in 4,096 tokens", _keys_found(model, tokenizer, tokens)]


def int8_attention(args: Any) -> Lines:
    """The weights are in int8 on both sides."""
    model, tokenizer, tokens = _smollm2(args, quantize=True)
    for name in "float", "int8":
        quantize(model, attention=name == "int8")
        perplexity = model.loss(tokens[None, :LENGTH]).exp()
        yield [f"{name} attention, {LENGTH:,} tokens", f"perplexity {perplexity:.3f}"]
        found = _keys_found(model, tokenizer, tokens)
        yield [f"{name} attention, a pass key in 4,096 tokens", found]


def int8_attention_encoder(args: Any) -> Lines:
    """The cosine of each token's last state."""
    name = "answerdotai/ModernBERT-base"
    model, tokens = transformers.AutoModel.from_pretrained(name), _tokens(args, name, START, 4096)
    accelerate(model)
    states = {"float32": model(tokens[None])[0][0]}
    for label, attention in ("quantize", False), ("attention=True", True):
        quantize(model, attention=attention)
        states[label] = model(tokens[None])[0][0]
    for other, label in combinations(states, 2):
        cosines = cosine_similarity(states[label], states[other])
        yield [
            f"ModernBERT, 4,096 tokens, {label} against {other}",
            f"least cosine {cosines.min():.4f}, first percentile {cosines.quantile(0.01):.4f}, "
            f"median {cosines.median():.4f}, mean {cosines.mean():.4f}",
        ]


def stream(args: Any) -> Lines:
    model, _, tokens = _smollm2(args)
    text, sizes = tokens[:20_000], []
    alone = model.loss(text[None, -2000:]).exp()
    swap_attention(model, "local", **STREAMING)
    twin, state = to_recurrent(model.encoder), None
    for piece in text.view(-1, 1, 2000):
        output, state = twin.prefill(model.embedding(piece), state)
        sizes.append(sum(x.untyped_storage().nbytes() for entry in state for x in entry) / 2**20)
    last = cross_entropy(model.head(output[0, :-1]), text[-1999:]).exp()
    name = _label("local", STREAMING)
    yield [
        f"{name}, the last 2,000 of 20,000",
        f"perplexity {last:.2f}; full on them alone {alone:.2f}",
    ]
    yield ["its state after 4,000 and after 20,000", f"{sizes[1]:.0f} and {sizes[-1]:.0f} MiB"]


def int8_language_model(args: Any) -> Lines:
    """Perplexity on four pieces of 2,048 tokens."""
    (floats, _, tokens), rounded = _smollm2(args), _smollm2(args, quantize=True)[0]
    for name, model in ("float32", floats), ("int8", rounded), ("int8, int8 cache", rounded):
        twin, losses = copy.copy(model), []
        twin._modules = {**model._modules, "encoder": to_recurrent(model.encoder)}
        for piece in tokens[:LENGTH].view(4, 1, -1):
            state = _empty_int8_state(twin, piece) if "cache" in name else None
            with multiplying_caches(True):
                output, _ = twin.encoder.prefill(model.embedding(piece), state)
            losses.append(cross_entropy(model.head(output[0, :-1]), piece[0, 1:]))
        size = sum(x.nbytes for x in {*model.parameters(), *model.buffers()}) / 2**20
        yield [
            f"SmolLM2, {name}",
            f"perplexity {torch.stack(losses).mean().exp():.3f}, {size:.0f} MiB",
        ]


def _both(kind: Any, name: str) -> tuple[Any, list[Any]]:
    models = [kind.from_pretrained(name) for _ in range(2)]
    quantize(models[1])
    return transformers.AutoTokenizer.from_pretrained(name), models


def int8_embeddings(args: Any) -> Lines:
    for name, longest in ("all-MiniLM-L6-v2", 256), ("all-mpnet-base-v2", 384):
        tokenizer, models = _both(transformers.AutoModel, f"sentence-transformers/{name}")
        options = {"truncation": True, "max_length": longest, "return_tensors": "pt"}
        texts = [tokenizer(x["context"], **options) for x in xquad()]
        cosines = cosine_similarity(
            *(torch.cat([model(**x)[0].mean(1) for x in texts]) for model in models)
        )
        yield [f"{name}, int8", f"least cosine {cosines.min():.5f}, mean {cosines.mean():.5f}"]


def _f1(answer: str, gold: str) -> float:
    """As SQuAD defines it."""
    plain = (
        x.lower().translate(dict.fromkeys(map(ord, string.punctuation))) for x in (answer, gold)
    )
    a, b = (Counter(re.sub(r"\b(a|an|the)\b", " ", x).split()) for x in plain)
    return 2 * (a & b).total() / max(a.total() + b.total(), 1)


def int8_answers(args: Any) -> Lines:
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer, models = _both(transformers.AutoModelForQuestionAnswering, name)
    scores: list[list[float]] = [[], []]
    for context, question in ((x["context"], one) for x in xquad() for one in x["qas"]):
        inputs = tokenizer(
            question["question"], context, truncation="only_second", return_tensors="pt"
        )
        inside = torch.tensor([part == 1 for part in inputs.sequence_ids()])
        allowed = (inside[:, None] & inside).triu().tril(30)
        for model, found in zip(models, scores, strict=True):
            output = model(inputs.input_ids)
            spans = (output.start_logits.t() + output.end_logits).where(allowed, -torch.inf)
            first, last = (
                inputs.token_to_chars(i) for i in divmod(int(spans.argmax()), len(spans))
            )
            found.append(_f1(context[first.start : last.end], question["answers"][0]["text"]))
    floats, rounded = (100 * sum(x) / len(x) for x in scores)
    yield ["DistilBERT on XQuAD", f"F1 {floats:.2f} in float32, {rounded:.2f} in int8"]


def _tokens(args: Any, name: str, start: int, count: int) -> Tensor:
    text = args.text.read_text(encoding="utf-8")[start : start + 8 * count]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer.encode(text, verbose=False)[:count])


def _prediction_inputs(args: Any, name: str) -> tuple[Any, list[dict[str, Tensor]]]:
    """The class of a model, and four pieces of 256 tokens as it takes them."""
    pieces = _tokens(args, name, START, 1024).view(4, 1, -1)
    if "t5" in name:
        inputs = [{"input_ids": x, "labels": x.roll(-128, 1)} for x in pieces]
        return transformers.AutoModelForSeq2SeqLM, inputs
    if "whisper" not in name:
        return transformers.AutoModelForCausalLM, [{"input_ids": x} for x in pieces]
    sound = 0.05 * torch.randn(4, 160_000, generator=torch.Generator().manual_seed(0))
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    heard = extract(list(sound.numpy()), sampling_rate=16_000, return_tensors="pt").input_features
    pairs = zip(heard.split(1), pieces, strict=True)
    inputs = [{"input_features": x, "decoder_input_ids": y} for x, y in pairs]
    return transformers.AutoModelForSpeechSeq2Seq, inputs


def int8_predictions(args: Any) -> Lines:
    """The KL divergence from float32. Whisper's decoder reads the text, while it hears noise."""
    for name in PREDICTORS:
        kind, inputs = _prediction_inputs(args, name)
        model = kind.from_pretrained(name, dtype=torch.float32)
        floats = torch.cat([model(**x).logits[0] for x in inputs]).log_softmax(1)
        quantize(model)
        rounded = torch.cat([model(**x).logits[0] for x in inputs]).log_softmax(1)
        divergence = kl_div(rounded, floats, reduction="batchmean", log_target=True)
        yield [f"{name.partition('/')[2]}, int8", f"KL divergence {divergence:.4f} a token"]


def lora_gradients(args: Any) -> Lines:
    """The first step's, on three pieces of the text."""
    pieces, found = _tokens(args, SMOLLM2_360M, START, 3 * TOKENS).view(3, 1, -1), []
    for precision in "float32", "int8":
        model = adapted(SMOLLM2_360M, precision)
        trained = [x for x in model.parameters() if x.requires_grad]
        with torch.enable_grad():
            each = (torch.autograd.grad(model(x, labels=x).loss, trained) for x in pieces)
            found.append(torch.stack([parameters_to_vector(x).double() for x in each]))
    cosines = ", ".join(f"{x:.4f}" for x in cosine_similarity(*found))
    yield ["SmolLM2-360M, the adapters' gradients in int8", f"cosines {cosines} with float32's"]


def lora_training(args: Any) -> Lines:
    """100 steps from the start of the text. The loss is that on 16 later pieces."""
    lessons = _tokens(args, SMOLLM2, 0, 100 * TOKENS).view(100, 1, -1)
    held_out = _tokens(args, SMOLLM2, START, 16 * TOKENS).view(16, 1, -1)

    def loss(model: Any) -> Tensor:
        return torch.stack([model(x, labels=x).loss for x in held_out]).mean()

    for precision in "float32", "int8":
        model = adapted(SMOLLM2, precision)
        if precision == "float32":  # That changes nothing but the time.
            accelerate(model)
        before, optimizer = loss(model), optimizer_for(model)
        with torch.enable_grad():
            for tokens in lessons:
                step(model, optimizer, tokens)
        yield [
            f"SmolLM2, LoRA in {precision}",
            f"held-out loss {before:.4f}, then {loss(model):.4f}",
        ]


_INT8 = int8_language_model, int8_embeddings, int8_answers, int8_predictions
_INT8 += int8_attention, int8_attention_encoder
PARTS = {x.__name__: x for x in (types, pass_key, stream, *_INT8, lora_gradients, lora_training)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Set XQUAD to xquad.en.json.")
    parser.add_argument("text", type=Path, help=f"UTF-8; it is read from character {START:,}")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--plot", type=Path, help="a file for perplexity against time")
    parser.add_argument("--model", choices=[SMOLLM2, SMOLLM2_360M], default=SMOLLM2)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print_table("Quality", ("Work", "Result"), lambda name: list(PARTS[name](args)), args.only)


if __name__ == "__main__":
    main()
