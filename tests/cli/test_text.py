import gzip
import random
import unicodedata

import pytest

from fast_transformers.cli import _text
from fast_transformers.cli._text import read_text

FRENCH = "Où êtes-vous allé cet été ?\nÀ la mer, près de Nîmes — “très bien”.\n" * 20
CHAT = "hi 😀🎉 →∑ ok\n" * 20


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "text.txt"
        path.write_bytes(data)
        return path

    return save


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_make_no_difference(saved, encoding, newline):
    assert read_text(saved(FRENCH.replace("\n", newline).encode(encoding)))[0] == FRENCH.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_symbols_are_not_taken_for_a_wrong_encoding(saved, encoding):
    assert read_text(saved(CHAT.encode(encoding)))[0] == CHAT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(saved, encoding):
    text = "plain words\n" * 30_000 + "a “café”\n"
    assert read_text(saved(text.encode(encoding)))[0] == text.encode()


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(unicodedata.normalize("NFD", FRENCH), id="combining accents"),
        pytest.param(FRENCH.rstrip(), id="no final newline"),
        pytest.param(f"\n{FRENCH}\n\n", id="blank lines around"),
        pytest.param(FRENCH.replace("\n", " \t\n"), id="trailing blanks"),
        pytest.param(FRENCH.replace(" ?", "\xa0?"), id="no-break spaces"),
    ],
)
def test_other_habits_of_editors(saved, text):
    assert read_text(saved(text.encode()))[0] == FRENCH.encode()


BAD_FILES = {
    "nothing": (b"", "is empty"),
    "blanks": (b" \r\n\n", "is empty"),
    "only a BOM": (b"\xef\xbb\xbf", "is empty"),
    "one line": (b"hello\n", "too short"),
    "zeros": (bytes(9000), "binary"),
    "noise": (random.Random(0).randbytes(9000), "binary"),
    "an archive": (gzip.compress(FRENCH.encode(), mtime=0), "binary"),
    "token ids": (b"".join(i.to_bytes(2, "little") for i in range(5000)), "binary"),
    "cut within a character": (FRENCH.encode()[:-3], "is not valid utf-8"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files(refusal, saved, data, cause):
    line = refusal("demo", "--text", saved(data))
    assert "text.txt" in line and cause in line


def test_the_guessed_encoding_is_shown(command, saved):
    assert read_text(saved(FRENCH.encode()))[1] == "utf-8"
    path = saved(FRENCH.encode("cp1252"))
    assert "text.txt, read as cp1252\n" in command(
        "demo", "--text", path, "--length", 8, "--steps", 1
    )


def test_paths_that_cannot_be_read(refusal, tmp_path):
    assert "Is a directory" in refusal("demo", "--text", tmp_path)
    assert "[red]\\x1b[2J\\n: No such file" in refusal("demo", "--text", "[red]\x1b[2J\n")


def test_the_size_limit(refusal, saved, monkeypatch):
    monkeypatch.setattr(_text, "LARGEST_FILE", 2**20)
    assert "larger than 1 MiB" in refusal("demo", "--text", saved(b"a" * (2**20 + 1)))


@pytest.mark.parametrize(
    "text",
    [
        "Le café est très bon, n’est-ce pas ? \nOui, déjà vu.\n",
        "Größe und Straße, schön.\n",
        "It’s “fine” – £5 or €6.\n",
    ],
)
def test_a_short_windows_file_is_not_taken_for_a_rare_code_page(saved, text):
    assert _text.read_characters(saved(text.encode("cp1252")))[0] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["a \x1b[32mOK\x1b(B\x1b[m\n", "é \x1b[1m\a\n", "N\bNA\bA\n", "a\x1fb\x1e", "GIF89a is old\n"],
)
def test_control_codes_and_signatures_are_text(saved, text, encoding):
    assert _text.read_characters(saved((text * 9).encode(encoding)))[0] == text * 9


def test_the_encoding_can_be_named(command, refusal, saved):
    assert read_text(saved(FRENCH.encode("utf-8-sig")), "utf-8")[0] == FRENCH.encode()
    path = saved(FRENCH.encode("mac-roman"))
    assert read_text(path, "mac-roman")[0] == FRENCH.encode()
    demo = "demo", "--text", path, "--length", 8, "--steps", 1, "--encoding"
    assert "read as mac-roman\n" in command(*demo, "mac-roman")
    assert "not valid utf-8" in refusal(*demo, "utf-8")
    for name in "klingon", "hex", "":
        assert "not a text encoding" in refusal(*demo, name)
