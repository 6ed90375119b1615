"""`fast-transformers generate`: a language model's answer, as it is written."""

from typing import Any

from ._model import Speaker


def run(prompt: str, system: str | None, raw: bool, **options: Any) -> None:
    speaker = Speaker(**options)
    tokens = speaker.tokenizer.encode(prompt, system, raw)
    speaker.answer(tokens, continues=raw or not speaker.tokenizer.can_chat)
