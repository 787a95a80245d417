"""Text, however it was saved."""

import pytest

from doctor import files

TEXT = "Déjà vu, naïve “quotes” — 5 €\r\nzweite Zeile"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_usual_encoding_gives_the_same_text(encoding):
    assert files.decode(TEXT.encode(encoding)) == TEXT


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_is_empty_text_and_nothing_is_logged(data, caplog):
    assert (files.decode(data), caplog.records) == ("", [])


def test_text_that_names_an_encoding_is_not_believed():
    text = '<?xml version="1.0" encoding="koi8-r"?> <meta charset="shift_jis"> café'
    assert files.decode(text.encode()) == files.decode(text.encode("cp1252")) == text
