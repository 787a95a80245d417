"""Say what a file is, when it is not the model or the table that it should be."""

_LFS = b"version https://git-lfs"
_SIGNS = (
    (_LFS, "it is a Git LFS pointer. Fetch the real file with `git lfs pull`"),
    (b"<!doctype html", "it is a web page, probably saved in place of a download"),
    (b"<html", "it is a web page, probably saved in place of a download"),
    (b"pk\x03\x04", "it is a zip archive, such as torch.save writes"),
    (b"gguf", "it is a GGUF file"),
    (b"\x89hdf", "it is an HDF5 file"),
    (b"{", "it is JSON"),
    (b"<", "it is XML"),
)
_SAVE_AS_TABLE = "Save it as CSV, JSON Lines or Parquet"
_WORKBOOK = f"it is an Excel workbook, or another Office file. {_SAVE_AS_TABLE}"
_NO_TABLES = (
    ((b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "it is compressed. Unpack it first"),
    ((b"\xd0\xcf\x11\xe0",), _WORKBOOK),
    ((b"ARROW1", b"\xff\xff\xff\xff"), f"it is an Arrow file. {_SAVE_AS_TABLE}"),
    ((b"SQLite format",), f"it is an SQLite database. {_SAVE_AS_TABLE}"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), f"it is a pickle. {_SAVE_AS_TABLE}"),
    ((b"%PDF-",), "it is a PDF"),
    ((b"{\\rtf",), "it is rich text. Save it as plain text"),
    ((b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"), "it is a picture"),
    ((b"fLaC\0", b"ID3\x03", b"ID3\x04", b"OggS\0"), "it is a recording"),
    ((b"\x93NUMPY",), "it is a numpy array. Give it the ending .npy"),
)


def what_it_is(start: bytes) -> str:
    """From the file's first bytes. Empty if they say nothing."""
    if not start:
        return "it is empty"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((meaning for sign, meaning in _SIGNS if text.startswith(sign)), "")


def lfs_pointer(start: bytes) -> str:
    return what_it_is(start) if start.startswith(_LFS) else ""


def not_a_table(start: bytes) -> str:
    """What a file is that is neither a table nor lines of text. A text may well begin with a tag or a brace."""
    if start.startswith(b"PK\x03\x04"):
        is_workbook = any(
            sign in start for sign in (b"[Content_Types]", b"xl/", b"docProps/", b"spreadsheet", b"_rels/")
        )
        return _WORKBOOK if is_workbook else "it is a zip archive. Unpack it first"
    if start.startswith(b"RIFF") and start[8:12] in (b"WAVE", b"WEBP"):
        return "it is a recording" if start[8:12] == b"WAVE" else "it is a picture"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((_LFS, b"<!doctype html", b"<html", b"<?xml", b"\x89hdf")):
        return what_it_is(start)
    return next((meaning for signs, meaning in _NO_TABLES if start.startswith(signs)), "")
