"""The `fast-transformers` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ._arguments import parse
from ._terminal import Failure, one_line

__all__ = ["main"]

# What a shell reports for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        options = vars(parse(argv))
        # Torch takes seconds to load: --help should not wait for it, and Ctrl-C may come then.
        import_module(f"{__name__}._{options.pop('command')}").run(**options)
    except Failure as failure:
        print(f"fast-transformers: {one_line(str(failure))}", file=sys.stderr)
        return failure.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0
