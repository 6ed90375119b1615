"""Between the user's text and a model's tokens."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from ._terminal import BadArgument, Failure

BYTES = 256
_FILES = "tokenizer.json", "tokenizer_config.json"
_LONGEST_TIDYING = 4  # Characters, as in " n't".
_ENDINGS = range(8, 64)  # Tokens of a prompt that may do for decoding what follows it.
_NO_CHAT = "--system needs a model with a chat template, and no --raw"


class ByteTokenizer:
    """A token is a byte of UTF-8."""

    stop_tokens: tuple[int, ...] = ()
    can_chat = False

    def encode(self, prompt: str, system: str | None, raw: bool) -> list[int]:
        if system is not None:
            raise BadArgument(_NO_CHAT)
        return list(prompt.encode())

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens that go before any text, and those of its own characters."""
        return [], list(text.encode())

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """What these tokens add to the text of `after`, each part once no token can change it."""
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "backslashreplace")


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
        self.can_chat = bool(self._tokenizer.chat_template)

    def encode(self, prompt: str, system: str | None, raw: bool) -> list[int]:
        if raw or not self.can_chat:
            if system is not None:
                raise BadArgument(_NO_CHAT)
            return list(self._tokenizer.encode(prompt, verbose=False))
        return self.encode_chat([("system", system), ("user", prompt)])

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        # A "</s>" in the text is four characters, and a token that is put behind it is none.
        options = {"split_special_tokens": True, "return_special_tokens_mask": True}
        found = self._tokenizer(text, **options, verbose=False)
        tokens, added = found["input_ids"], found["special_tokens_mask"]
        own = [x for x, is_added in zip(tokens, added, strict=True) if not is_added]
        return tokens[: added.index(0)] if own else [], own

    def encode_chat(self, turns: Iterable[tuple[str, str | None]]) -> list[int]:
        from jinja2 import TemplateError

        chat = [{"role": role, "content": text} for role, text in turns if text is not None]
        try:
            return list(
                self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
        except TemplateError as error:
            raise Failure(f"the chat template failed, which --raw avoids: {error}") from error

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        seen = self._ending(after)
        known, done = self._decode(seen), 0

        def added_in(text: str) -> str:
            return text[len(commonprefix([known, text])) :]  # noqa: RUF071

        # A later byte may complete a character or spoil a whole run, and tidying drops spaces.
        spoiler = [x for x in [self._tokenizer.get_vocab().get("<0xFF>")] if x is not None]
        unsettled = _LONGEST_TIDYING if self._tokenizer.clean_up_tokenization_spaces else 0
        for token in tokens:
            seen.append(token)
            texts = [self._decode(seen), self._decode(seen + spoiler)]
            text = added_in(commonprefix(texts).rstrip("\ufffd"))  # noqa: RUF071
            if piece := text[done : max(len(text) - unsettled, 0)]:
                done += len(piece)
                yield piece
        yield added_in(self._decode(seen))[done:]

    def _ending(self, tokens: Sequence[int]) -> list[int]:
        """Enough of the last ones for what follows to be decoded as it is after them all."""
        for count in _ENDINGS:
            text = self._decode(list(tokens[-count:]))
            if text.strip() and not text.startswith("\ufffd"):
                return list(tokens[-count:])
        return list(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def find_tokenizer(model: str, vocab_size: int) -> ByteTokenizer | PublishedTokenizer:
    folder = Path(model)
    if not folder.is_dir() or any((folder / name).is_file() for name in _FILES):
        return PublishedTokenizer(model)
    if vocab_size != BYTES:
        raise Failure(f"{model} has no tokenizer: add one with tokenizer.save_pretrained(folder)")
    return ByteTokenizer()
