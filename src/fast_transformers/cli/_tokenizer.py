"""Between the user's text and a model's tokens."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._terminal import BadArgument, Failure

BYTES = 256
_FILES = "tokenizer.json", "tokenizer_config.json"
_NO_CHAT = "--system needs a model with a chat template, and no --raw"


class ByteTokenizer:
    """A token is a byte of UTF-8."""

    stop_tokens: tuple[int, ...] = ()

    def encode(self, prompt: str, system: str | None, raw: bool) -> list[int]:
        if system is not None:
            raise BadArgument(_NO_CHAT)
        return list(prompt.encode())

    def decoder(self, prompt: list[int]) -> Callable[[int], str]:
        """Gives the text that each new token completes."""
        stream = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        return lambda token: stream.decode(bytes([token]))


class PublishedTokenizer:
    """The same, by the tokenizer and the chat template that come with a model."""

    def __init__(self, model: str) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ValueError(f"cannot read the tokenizer of {model}: {error}") from error
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise Failure(f"{model} has no tokenizer.json")
        end = self._tokenizer.eos_token_id
        self.stop_tokens = () if end is None else (end,)

    def encode(self, prompt: str, system: str | None, raw: bool) -> list[int]:
        tokenizer = self._tokenizer
        if raw or not tokenizer.chat_template:
            if system is not None:
                raise BadArgument(_NO_CHAT)
            return list(tokenizer.encode(prompt))
        from jinja2 import TemplateError

        turns = ("system", system), ("user", prompt)
        chat = [{"role": role, "content": text} for role, text in turns if text is not None]
        try:
            return list(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
        except TemplateError as error:
            raise Failure(f"the chat template failed, which --raw avoids: {error}") from error

    def decoder(self, prompt: list[int]) -> Callable[[int], str]:
        from tokenizers.decoders import DecodeStream

        # It holds a character back until its last token, and needs the prompt to place spaces.
        stream = DecodeStream(prompt, skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer.backend_tokenizer, token) or ""


def find_tokenizer(model: str, vocab_size: int) -> ByteTokenizer | PublishedTokenizer:
    folder = Path(model)
    if not folder.is_dir() or any((folder / name).is_file() for name in _FILES):
        return PublishedTokenizer(model)
    if vocab_size != BYTES:
        raise Failure(f"{model} has no tokenizer: add one with tokenizer.save_pretrained(folder)")
    return ByteTokenizer()
