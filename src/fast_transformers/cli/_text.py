"""The texts that the commands read."""

import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from ._terminal import Failure

# The demo trains on a few MiB, so a larger file is more likely a mistake than a need.
LARGEST_FILE = 64 * 2**20


def python_manual() -> bytes:
    """Each paragraph once: topics overlap, and the held-out part must be new to the model."""
    paragraphs = "\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_text(path: Path, encoding: str | None = None) -> tuple[bytes, str]:
    """The same UTF-8 for the same text as a reader sees it, and the encoding of the file."""
    text, encoding = read_characters(path, encoding)
    lines = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").splitlines()
    text = "\n".join(map(str.rstrip, lines)).strip()
    if not text:
        raise Failure(f"{path} is empty")
    return f"{text}\n".encode(), encoding


def read_characters(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The file's own characters, with \\n for each line end, and its encoding: given or guessed."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from error
    if len(data) > LARGEST_FILE:
        raise Failure(f"{path} is larger than {LARGEST_FILE >> 20} MiB; give a part of it")
    encoding = encoding or _likely_encoding(data)
    advice = "If it is text, name its encoding with --encoding"
    try:
        text = data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        where = f"byte {error.start:,} is not valid {encoding}"
        raise Failure(f"{path} is binary or damaged: {where}. {advice}") from error
    if "\0" in text:
        raise Failure(f"{path} is binary: as {encoding}, it holds null characters. {advice}")
    if not text:
        raise Failure(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def _likely_encoding(data: bytes) -> str:
    import chardet  # Slow to load, and only a user's own file needs it.

    guess = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,  # A rare code page fits a short text by luck.
        max_bytes=LARGEST_FILE,
        prefer_superset=True,
        compat_names=False,
    )
    # It names none for ASCII with a terminal's colours, or that starts as a binary format does.
    return guess["encoding"] or "utf-8"
