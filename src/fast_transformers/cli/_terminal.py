"""What reaches the terminal: failures, progress, and text that came from elsewhere."""

import re

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn


class Failure(Exception):
    """Ends the command with one line on standard error."""

    status = 1


class BadArgument(Failure):
    status = 2


def one_line(text: str) -> str:
    """`text` with each control character spelt out, as in `\\x1b`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(data: bytes) -> str:
    """Any bytes as lines of text that cannot command a terminal."""
    lines = data.decode(errors="backslashreplace").expandtabs().split("\n")
    return "\n".join(map(one_line, lines))


def harmless(text: str) -> str:
    """Prose as it is, but for control codes other than tabs and line ends, which are spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: one_line(code[0]), text)


def progress_bar() -> Progress:
    """A bar on standard error, if that is a terminal. It leaves nothing behind."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        redirect_stdout=False,
        auto_refresh=False,  # A thread that draws would disturb the timings.
    )
