"""The commands and their options. Nothing here imports torch."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ._terminal import BadArgument

CAUSAL_TYPES = ("causal-linear", "retention", "gated-linear", "delta", "local", "full")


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


def _add_demo(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="a text file (default: Python's own manual)")
    add(
        "--attention",
        choices=CAUSAL_TYPES,
        default=CAUSAL_TYPES[0],
        metavar="NAME",
        help="%(choices)s (default: %(default)s)",
    )
    add(
        "--length", type=_whole(1), default=2048, metavar="L", help="context in bytes (%(default)s)"
    )
    add("--steps", type=_whole(1), default=600, metavar="N", help="training steps (%(default)s)")
    add("--seed", type=_whole(0, 2**63 - 1), default=0, metavar="S", help="(default: 0)")
    add("--device", default="cpu", metavar="D", help="a torch device (default: cpu)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="fast-transformers", description="Swappable attention for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_demo(command("demo", "Train a small byte-level language model, and sample from it."))
    command("info", "Show versions, threads and back ends.")
    return parser.parse_args(argv)
