import os
import signal
import subprocess
import sys

import pytest

from fast_transformers.cli import main


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives its standard output."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail with one line and no other output, and gives that line."""

    def run(*arguments):
        assert main(list(map(str, arguments))) in (1, 2)
        output, errors = capsys.readouterr()
        assert output == ""
        assert errors.endswith("\n") and errors[:-1].isprintable()
        return errors

    return run


@pytest.fixture
def start():
    """Starts the command as a process, in a group of its own as a shell would."""
    started = []

    def run(*arguments, stdout=subprocess.PIPE, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", "fast_transformers.cli", *map(str, arguments)],
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,
            # Tests run as a background job would otherwise pass on that they ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield run
    for process in started:
        with process:
            process.kill()
