import os
import signal
import subprocess
import sys

import pytest
from models.helpers import encoder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fast_transformers.cli import main
from fast_transformers.models import LanguageModel

TEMPLATE = "{% for m in messages %}{{m.role}}:{{m.content}};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}answer:{% endif %}"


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


@pytest.fixture
def tokenizer(tmp_path):
    """A token for each byte and one for the end, beside a model in `tmp_path`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    LanguageModel(257, encoder()).save_pretrained(tmp_path)
    made.save_pretrained(tmp_path)
    return made


@pytest.fixture
def answering(monkeypatch):
    """Makes every model stream these tokens, and gives what it was asked."""

    def answer(tokens):
        asked = {}

        def stream(model, prompts, **options):
            asked.update(options, prompts=prompts)
            return ([token] for token in tokens)

        monkeypatch.setattr(LanguageModel, "stream", stream)
        return asked

    return answer
