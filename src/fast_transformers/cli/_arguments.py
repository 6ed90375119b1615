"""The commands and their options. Nothing here imports torch."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import backends
from ._terminal import BadArgument

CAUSAL_TYPES = "full", "local", "causal-linear", "retention", "gated-linear", "delta"
DEMO_TYPES = *CAUSAL_TYPES, "block-sparse", "gated-deltanet", "kda", "gla", "mamba2"
BIDIRECTIONAL_TYPES = "full", "local", "linear", "clustered", "improved-clustered", "reformer"
DEMO_STEPS = 2200
LONGEST_CONTEXT = 8192
NEW_TOKENS = 256
_DTYPES = "float32", "bfloat16", "float16", "float64"
_LENGTHS = 512, 1024, 2048, 4096, 8192, 16384


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadArgument(message)


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return convert


def _real(most: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if 0 <= float(text) <= most and math.isfinite(float(text)):
                return float(text)
        except ValueError:
            pass
        limit = "up" if most == math.inf else f"to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 {limit}")

    return convert


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _text(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it has bytes that are no text in this locale") from None


def _encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        "a".encode(name)
        return name
    raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding, such as utf-8 or cp1252")


def _option(parser: Any, flag: str, metavar: str, default: Any, about: str, **more: Any) -> None:
    """An option of a parser or a group. Numbers are whole and positive unless `type` differs."""
    values = default if isinstance(default, tuple) else [default]
    if isinstance(values[0], int):
        more.setdefault("type", _whole(1))
    if "choices" in more:
        about += ": %(choices)s"
    if default is not None:
        about += f" (default: {' '.join(map(str, values))})"
    parser.add_argument(flag, metavar=metavar, default=default, help=about, **more)


def _add_demo(parser: argparse.ArgumentParser) -> None:
    option = partial(_option, parser)
    option("--text", "FILE", None, "a text file (default: Python's own manual)", type=Path)
    option("--encoding", "NAME", None, "of that file (default: a guess)", type=_encoding)
    option("--attention", "NAME", "causal-linear", "a causal type", choices=DEMO_TYPES)
    option("--length", "L", 2048, "the context, in bytes")
    steps = f"training steps (default: {DEMO_STEPS}, or fewer for a short text)"
    option("--steps", "N", None, steps, type=_whole(1))
    option("--seed", "S", 0, "for the weights, the data and the sample", type=_whole(0, 2**64 - 1))
    option("--device", "D", "cpu", "a torch device")


def _add_model(parser: argparse.ArgumentParser) -> None:
    model = "a folder, or a name on Hugging Face's hub"
    parser.add_argument("model", metavar="MODEL", type=os.path.expanduser, help=model)
    dtype = "of the weights (default: float32, or that of save_pretrained)"
    _option(parser, "--dtype", "TYPE", None, dtype, choices=_DTYPES)
    parser.add_argument("--quantize", action="store_true", help="store the weights in int8")
    parser.add_argument(
        "--quantize-attention",
        action="store_true",
        help="as --quantize, with attention and its cache in int8 too",
    )
    _option(parser, "--device", "D", "cpu", "a torch device")


def _add_generate(parser: argparse.ArgumentParser) -> None:
    _add_chat(parser)
    prompt = "a message to a chat model, or a text for any other to continue"
    parser.add_argument("prompt", metavar="PROMPT", type=_text, help=prompt)
    raw = "continue PROMPT, without the chat template"
    parser.add_argument("--raw", action="store_true", help=raw)


def _add_perplexity(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    option = partial(_option, parser)
    parser.add_argument("file", metavar="FILE", type=Path, help="a text file")
    option("--encoding", "NAME", None, "of that file (default: a guess)", type=_encoding)
    types = "compare these types in the softmax layers' place"
    option("--attention", "NAME", None, types, nargs="+", action="extend")
    context = f"tokens read together (default: the model's limit, up to {LONGEST_CONTEXT})"
    option("--context", "L", None, context, type=_whole(1))
    option("--max-tokens", "N", None, "read only the start of the text", type=_whole(2))
    option("--local-context", "C", 2048, "for local: a query sees half as many keys behind it")
    option("--global-tokens", "G", 4, "for local", type=_whole(0))
    option("--block-size", "B", None, "for block-sparse", type=_whole(1))
    option("--n-blocks", "K", None, "for block-sparse", type=_whole(2))


def _add_chat(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    option = partial(_option, parser)
    option("--system", "TEXT", None, "a system message for a chat model", type=_text)
    option("--seed", "S", None, "for the draws (default: a fresh one)", type=_whole(0, 2**64 - 1))
    group = parser.add_argument_group("settings", "Each overrides the model's generation config.")
    option = partial(_option, group)
    most = f"the most tokens to generate (default: {NEW_TOKENS})"
    option("--max-new-tokens", "N", None, most, type=_whole(1))
    temperature = "0 takes the likeliest token (default: 0, or 1 with --top-k, --top-p or --min-p)"
    option("--temperature", "T", None, temperature, type=_real())
    option("--top-k", "K", None, "draw from the K likeliest tokens; 0 for all", type=_whole(0))
    option("--top-p", "P", None, "draw from the likeliest that add up to P", type=_real(1))
    option("--min-p", "P", None, "drop those below P times the likeliest", type=_real(1))
    penalty = "above 1, the tokens of the text so far become less likely"
    option("--repetition-penalty", "R", None, penalty, type=_positive)
    bare = "of that config, take only the stop tokens"
    group.add_argument("--no-generation-config", action="store_true", help=bare)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    option, switch = partial(_option, parser), partial(parser.add_argument, action="store_true")
    usual = f"{' '.join(BIDIRECTIONAL_TYPES)}; with --causal: {' '.join(CAUSAL_TYPES)}"
    option("--types", "NAME", None, f"attention types (default: {usual})", nargs="+")
    option("--lengths", "L", _LENGTHS, "sequence lengths", nargs="+")
    option("--batch", "N", 1, "sequences in a batch")
    option("--heads", "H", 8, "attention heads", type=_whole(1, 2**16))
    option("--width", "E", 64, "the width of one head", type=_whole(1, 2**16))
    option("--dtype", "TYPE", "float32", "of the inputs", choices=_DTYPES)
    option("--device", "D", "cpu", "a torch device")
    option("--backend", "NAME", None, "force a back end", choices=backends.NAMES)
    switch("--causal", help="measure causal attention")
    switch("--train", help="measure the backward pass too")
    option("--local-context", "C", 128, "the window of local attention")
    option("--clusters", "C", 100, "for the clustered types")
    option("--topk", "K", 32, "for exact-topk and the improved clustered types")
    limit = "skip a type from the length whose measurement takes longer"
    option("--time-limit", "SECONDS", 30, limit, type=_whole(1, 86400))
    switch("--json", dest="as_json", help="print JSON in place of the table")
    option("--plot", "FILE", None, "also draw a .png, .svg or .pdf; needs matplotlib", type=Path)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="fast-transformers", description="Swappable attention for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_demo(command("demo", "Train a small byte-level language model, and sample from it."))
    _add_generate(command("generate", "Stream the text of a language model, and give its speed."))
    _add_chat(command("chat", "Talk with a language model: each line of input is a message."))
    _add_perplexity(command("perplexity", "Measure how well a language model predicts a text."))
    _add_bench(command("bench", "Measure the time and memory of attention types beside SDPA."))
    command("info", "Show versions, threads and back ends.")
    return parser.parse_args(argv)
