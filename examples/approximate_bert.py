"""Swap the attention of a fine-tuned BERT for improved-clustered attention, with no training.

    python examples/approximate_bert.py DATA.json

DATA.json holds questions in SQuAD's format. This repeats the experiment of Vyas et al. 2020: it
reports F1 and time with both attentions, then the length from which the approximation is faster.
"""

import argparse
import json
import re
import string
import sys
import time
import timeit
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from fast_transformers.builders import AttentionBuilder
from fast_transformers.integrations.huggingface import use_attention

EXACT, APPROXIMATE = "full", "improved-clustered"
WINDOW, OVERLAP, LONGEST_QUESTION, LONGEST_ANSWER = 384, 128, 64, 30  # Tokens, as in BERT's paper.


class Question(NamedTuple):
    text: str
    context: str
    answers: list[str]


def read_questions(path: Path) -> list[Question]:
    """Those that have an answer. Exits with one line if the file will not do."""
    try:
        questions = [
            Question(item["question"], paragraph["context"], [a["text"] for a in item["answers"]])
            for article in json.loads(path.read_bytes())["data"]
            for paragraph in article["paragraphs"]
            for item in paragraph["qas"]
        ]
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except (ValueError, RecursionError) as error:
        sys.exit(f"{path} is not JSON in UTF-8 or UTF-16: {error}.")
    except KeyError as error:
        sys.exit(f"{path} is not in SQuAD's format: the field {error} is missing.")
    except TypeError:
        sys.exit(f"{path} is not in SQuAD's format, which nests data, paragraphs, qas and answers.")
    for number, question in enumerate(questions, 1):
        for text in question.text, question.context, *question.answers:
            if not isinstance(text, str) or not text.strip():
                sys.exit(f"{path}: question {number} has {text!r:.40} where text must be.")
    # A cased model reads "é" and "e" with a combining accent as different words.
    composed = partial(unicodedata.normalize, "NFC")
    answerable = [
        Question(composed(text), composed(context), list(map(composed, answers)))
        for text, context, answers in questions
        if answers
    ]
    return answerable or sys.exit(f"{path} holds no question with an answer.")


def words(text: str) -> Counter[str]:
    """As SQuAD scores them: without case, punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def f1(prediction: str, truth: str) -> float:
    said, wanted = words(prediction), words(truth)
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def answer(model, tokenizer, question: Question) -> str:
    """The likeliest span of the context, which is read in overlapping windows if it is long."""
    asked = tokenizer(question.text, add_special_tokens=False).encodings[0]
    asked.truncate(LONGEST_QUESTION)
    context = tokenizer(question.context, add_special_tokens=False, verbose=False).encodings[0]
    room = WINDOW - len(asked) - tokenizer.num_special_tokens_to_add(pair=True)
    context.truncate(room, stride=OVERLAP)
    candidates = []
    for piece in context, *context.overflowing:
        window = tokenizer.backend_tokenizer.post_process(asked, piece)
        inputs = {"input_ids": torch.tensor([window.ids])}
        if "token_type_ids" in tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.tensor([window.type_ids])
        output = model(**inputs)
        in_context = torch.tensor([part == 1 for part in window.sequence_ids])
        allowed = (in_context[:, None] & in_context).triu().tril(LONGEST_ANSWER - 1)
        scores = (output.start_logits.T + output.end_logits).where(allowed, -torch.inf)
        first, last = divmod(int(scores.argmax()), len(window))
        span = question.context[window.offsets[first][0] : window.offsets[last][1]]
        candidates.append((float(scores[first, last]), span))
    return max(candidates)[1]


def evaluate(model, tokenizer, questions: list[Question], label: str) -> tuple[float, float]:
    """F1 in percent, and seconds."""
    answer(model, tokenizer, questions[0])  # Warms up.
    errors = Console(stderr=True)
    shown = track(questions, label, console=errors, transient=True, disable=not errors.is_terminal)
    start = time.perf_counter()
    predictions = [answer(model, tokenizer, question) for question in shown]
    seconds = time.perf_counter() - start
    scores = [
        max(f1(prediction, truth) for truth in question.answers)
        for prediction, question in zip(predictions, questions, strict=True)
    ]
    return 100 * mean(scores), seconds


def attention_seconds(name: str, options: dict[str, int], config, length: int) -> float:
    """One layer's attention alone, since the model has no positions for long inputs."""
    heads = config.num_attention_heads
    q, k, v = torch.randn(3, 1, length, heads, config.hidden_size // heads)
    attention = AttentionBuilder.from_dictionary(options).get(name).eval()
    return min(timeit.repeat(partial(attention, q, k, v), number=1, repeat=5))


def report_lengths(options: dict[str, int], config, lengths: list[int]) -> None:
    table, faster_from = Table("tokens", f"{EXACT}, ms", f"{APPROXIMATE}, ms"), None
    for length in sorted(lengths):
        exact, approximate = (
            attention_seconds(name, options, config, length) for name in (EXACT, APPROXIMATE)
        )
        table.add_row(str(length), f"{1000 * exact:.2f}", f"{1000 * approximate:.2f}")
        faster_from = (faster_from or length) if approximate < exact else None
    Console().print(table)
    if faster_from:
        print(f"Of these lengths, {APPROXIMATE} is faster from {faster_from} tokens.")
    else:
        print(f"{APPROXIMATE} is still slower at {max(lengths)} tokens.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON file in SQuAD's format")
    parser.add_argument("--limit", type=positive, help="use only the first LIMIT questions")
    parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--clusters", type=positive, default=25)
    parser.add_argument("--topk", type=positive, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--lengths",
        type=positive,
        nargs="+",
        default=[128, 256, 384, 512, 768, 1024, 1536, 2048, 4096],
        help="the lengths at which to time the attention alone",
    )
    args = parser.parse_args()
    questions = read_questions(args.data)[: args.limit]
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForQuestionAnswering.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}: {str(error).splitlines()[0]}")

    options = {"clusters": args.clusters, "topk": args.topk}
    table = Table("attention", "F1", "seconds", title=f"{len(questions)} questions")
    for name in EXACT, APPROXIMATE:
        torch.manual_seed(args.seed)
        score, seconds = evaluate(use_attention(model, name, **options), tokenizer, questions, name)
        table.add_row(name, f"{score:.1f}", f"{seconds:.1f}")
    Console().print(table)
    report_lengths(options, model.config, args.lengths)


if __name__ == "__main__":
    main()
