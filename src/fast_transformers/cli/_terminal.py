"""What reaches the terminal: failures, progress, and text that came from elsewhere."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_CONTROL_CODES = *range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F)


class Failure(Exception):
    """Ends the command with one line on standard error."""

    status = 1


class BadArgument(Failure):
    status = 2


def harmless(text: str, kept: str = "") -> str:
    """`text` with its control codes spelt out, as in `\\x1b`: it cannot command a terminal."""
    return text.translate({c: ascii(chr(c))[1:-1] for c in _CONTROL_CODES if chr(c) not in kept})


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
