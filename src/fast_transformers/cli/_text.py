"""The text that the demo learns, as UTF-8."""

import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from ._terminal import Failure

LARGEST_FILE = 100 * 2**20


def python_manual() -> bytes:
    return "\n".join(dict.fromkeys(topics.values())).encode()


def read_text(path: Path) -> bytes:
    """The same bytes for the same text, whatever its encoding and line ends."""
    import charset_normalizer

    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from error
    if len(data) > LARGEST_FILE:
        raise Failure(f"{path} is larger than {LARGEST_FILE >> 20} MiB; give a part of it")
    decoded = charset_normalizer.from_bytes(data).best()
    if decoded is None:
        raise Failure(f"{path} is not text in any known encoding")
    text = "\n".join(unicodedata.normalize("NFC", str(decoded)).splitlines()).strip()
    if not text:
        raise Failure(f"{path} is empty")
    return text.encode()
