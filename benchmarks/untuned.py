"""`quantize(model)` on work that nothing was tuned for. The worst ratio comes first.

The peer is onnxruntime in int8 where the work is one pass of a text encoder, and else the untouched
model. Set XQUAD to xquad.en.json. The first run downloads and converts the models.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from engine_peers import onnx_runtime
from machine import in_turns, print_table
from rich.console import Console
from rich.progress import track
from traffic import MINILM, ROBERTA, mixed_texts, pretrained, to_summarize, tokenizer
from works import xquad

from fast_transformers import quantize
from fast_transformers.cli._measure import seconds

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
Shapes = list[tuple[int, int]]


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    peer: str
    theirs: Callable[[], object]


Cases = Iterator[Case]


def _encoder(name: str, shapes: Shapes, lone: Shapes | None = None) -> Cases:
    """Batches of real tokens without padding. Those of `lone` run on one thread."""
    model, threads = pretrained(name), torch.get_num_threads()
    quantize(model)
    text = " ".join(x["context"] for x in xquad())
    tokens = torch.tensor(tokenizer(name).encode(text, verbose=False))
    for count, part in (threads, shapes), (1, lone):
        torch.set_num_threads(count)
        peer = part and onnx_runtime(name)
        for size, length in part or ():
            ids = tokens[: size * length].view(size, length)
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            title = f"{name.partition('/')[2]}, {size} × {length}{', one thread' * (part is lone)}"
            yield Case(title, partial(model, **batch), "onnxruntime, int8", partial(peer, batch))
    torch.set_num_threads(threads)


def _untouched(load: Callable[[], Any], works: dict[str, Callable[[Any], object]]) -> Cases:
    """`load` gives a module, or a pipeline with a `model`."""
    ours, theirs = load(), load()
    quantize(ours if isinstance(ours, torch.nn.Module) else ours.model)
    for name, work in works.items():
        yield Case(name, partial(work, ours), "untouched", partial(work, theirs))


def shapes() -> Cases:
    lengths = [(1, length) for length in (4, 8, 32, 64, 128, 256, 512)]
    batches = [(2, 16), (4, 16), (8, 32), (32, 16), (64, 4), (64, 64), (4, 512)]
    yield from _encoder(MINILM, lengths + batches, [(1, 16), (1, 128), (16, 64)])
    yield from _encoder(
        ROBERTA, [(1, 4), (1, 64), (1, 512), (4, 16), (64, 16)], [(1, 16), (1, 128)]
    )


def families() -> Cases:
    for name in SENTIMENT, "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base":
        yield from _encoder(name, [(1, 16), (8, 64)])
    image = torch.rand(1, 3, 224, 224)
    load = partial(pretrained, "google/vit-base-patch16-224")
    yield from _untouched(load, {"ViT-base, an image": lambda model: model(image)})


def _writing(tokens: torch.Tensor, **options: Any) -> Callable[[Any], object]:
    options |= {"attention_mask": torch.ones_like(tokens), "min_new_tokens": 16}
    return lambda model: model.generate(tokens, max_new_tokens=16, **options)


def generation() -> Cases:
    name = "distilbert/distilgpt2"
    prompts = torch.tensor(tokenizer(name).encode(xquad()[0]["context"])[:128]).view(8, 16)
    works = {
        "distilgpt2, 16 tokens, sampled": _writing(prompts[:1], do_sample=True),
        "distilgpt2, 16 tokens, 8 texts": _writing(prompts),
    }
    yield from _untouched(partial(pretrained, name, "AutoModelForCausalLM"), works)
    name = "google-t5/t5-small"
    texts = to_summarize(name)["input_ids"]
    works = {
        "t5-small, 8 tokens in, 16 out": _writing(texts[:1, -8:]),
        "t5-small, 512 tokens in, 16 out": _writing(texts.flatten()[None, :512]),
    }
    yield from _untouched(partial(pretrained, name, "AutoModelForSeq2SeqLM"), works)


def libraries() -> Cases:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import pipeline

    questions = [x["qas"][0]["question"] for x in xquad()]
    pairs = [(questions[0], x["context"]) for x in xquad()[:8]]
    texts = mixed_texts()[:16]
    works = {
        "SentenceTransformer.encode, a question": lambda model: model.encode(questions[0]),
        "SentenceTransformer.encode, 16 texts": lambda model: model.encode(texts),
    }
    yield from _untouched(partial(SentenceTransformer, MINILM), works)
    load = partial(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2")
    yield from _untouched(load, {"CrossEncoder.predict, 8 pairs": lambda x: x.predict(pairs)})
    works = {
        "text-classification pipeline, a question": lambda run: run(questions[0]),
        "text-classification pipeline, 16 at once": lambda run: run(questions[:16], batch_size=16),
    }
    yield from _untouched(partial(pipeline, "text-classification", SENTIMENT), works)
    load = partial(pipeline, "text-generation", "distilbert/distilgpt2")
    lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
    works = {"text-generation pipeline, 16 tokens": lambda run: run(questions[0], **lengths)}
    yield from _untouched(load, works)


def _turn(work: Callable[[], object]) -> float:
    time.sleep(0.1)  # The other side's threads spin for a while after their last task.
    return seconds(work, budget=0.1)


def _times(case: Case, rounds: int) -> list[float]:
    case.ours(), case.theirs()
    return in_turns([partial(_turn, case.ours), partial(_turn, case.theirs)], rounds)


def _line(result: tuple[str, str, float, float]) -> list[str]:
    name, peer, ours, theirs = result
    return [name, f"{ours * 1e3:,.2f}", peer, f"{theirs * 1e3:,.2f}", f"{theirs / ours:.2f}×"]


PARTS = {x.__name__: x for x in (shapes, families, generation, libraries)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or onnxruntime reports to its makers.
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    results = [
        (case.name, case.peer, *_times(case, args.rounds))
        for part in track(args.only, "Timing", auto_refresh=False, console=Console(stderr=True))
        for case in PARTS[part]()
    ]
    results.sort(key=lambda x: x[3] / x[2])
    print_table("The worst first", ("Work", "ms", "Peer", "Its ms", "Ratio"), _line, results)


if __name__ == "__main__":
    main()
