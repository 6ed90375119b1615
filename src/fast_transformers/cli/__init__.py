"""The `fast-transformers` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ._arguments import parse
from ._terminal import Failure, harmless

__all__ = ["main"]

# What a shell reports for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        _run(argv)
    except Failure as failure:
        _complain(failure)
        return failure.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:  # Such as output to a full disk.
        _complain(error)
        _discard_output()
        return Failure.status
    return 0


def _run(argv: Sequence[str] | None) -> None:
    try:
        options = vars(parse(argv))
        # Torch takes seconds to load: --help should not wait for it, and Ctrl-C may come then.
        import_module(f"{__name__}._{options.pop('command')}").run(**options)
    finally:
        print(end="", flush=True)  # argparse hides its own failures to write.


def _complain(error: Exception) -> None:
    print(f"fast-transformers: {harmless(str(error))}", file=sys.stderr)


def _discard_output() -> None:
    """Python flushes once more as it exits, and would fail again."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
