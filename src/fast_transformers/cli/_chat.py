"""`fast-transformers chat`: a conversation, each part of which is read only once."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..models import PromptCache
from ._model import Speaker
from ._terminal import Failure

_EXCHANGE = ("assistant", "?"), ("user", "?")
_TURNS_AHEAD = 2  # A template may spare the latest answer, and rewrite it a turn later.


def run(system: str | None, **options: Any) -> None:
    """Each line of standard input is a message, until that ends."""
    cache = PromptCache()
    speaker = Speaker(**options, cache=cache)
    if not speaker.tokenizer.can_chat:
        raise Failure(f"{options['model']} has no chat template: use the generate command")
    turns = [] if system is None else [("system", system)]
    for message in _messages():
        turns.append(("user", message))
        prompt = speaker.tokenizer.encode_chat(turns)
        cache._expect(_later_prompts(speaker.tokenizer, turns))
        answer = speaker.answer(prompt)
        if not answer.is_whole:
            limit = f"{answer.length:,} token{'s' * (answer.length > 1)}"
            print(f"the answer was cut off at {limit}: see --max-new-tokens", file=sys.stderr)
        turns.append(("assistant", answer.text))


def _later_prompts(tokenizer: Any, turns: list[tuple[str, str]]) -> list[list[int]]:
    """The next ones, with stand-ins for what is to be said. They show what the template keeps."""
    prompts = []
    with suppress(Failure):  # If it refuses the real turns too, that is said then.
        for count in range(1, _TURNS_AHEAD + 1):
            prompts.append(tokenizer.encode_chat([*turns, *count * _EXCHANGE]))
    return prompts


def _messages() -> Iterator[str]:
    """The lines that are not blank, whichever way they end."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input().encode().decode("utf-8-sig")
        except EOFError:
            return
        except UnicodeError:
            raise Failure("a message has bytes that are no text in this locale") from None
        yield from filter(str.strip, line.split("\r"))
