"""`fast-transformers chat`: a conversation, each part of which is read only once."""

import sys
from typing import Any

from ..models import PromptCache
from ._model import Speaker
from ._terminal import Failure


def run(system: str | None, **options: Any) -> None:
    """Each line of standard input is a message, until that ends."""
    speaker = Speaker(**options, cache=PromptCache())
    if not speaker.tokenizer.can_chat:
        raise Failure(f"{options['model']} has no chat template: use the generate command")
    turns = [] if system is None else [("system", system)]
    while (message := _read_message()) is not None:
        if message:
            turns.append(("user", message))
            turns.append(("assistant", speaker.answer(speaker.tokenizer.encode_chat(turns))))


def _read_message() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input().encode().decode("utf-8-sig").strip()
    except EOFError:
        return None
    except UnicodeError:
        raise Failure("a message has bytes that are no text in this locale") from None
