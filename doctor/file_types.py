"""Say what a file is, when it is not the model that it should be."""

_SIGNS = (
    (b"version https://git-lfs", "it is a Git LFS pointer. Fetch the real file with `git lfs pull`"),
    (b"<!doctype html", "it is a web page, probably saved in place of a download"),
    (b"<html", "it is a web page, probably saved in place of a download"),
    (b"pk\x03\x04", "it is a zip archive, such as torch.save writes"),
    (b"gguf", "it is a GGUF file"),
    (b"\x89hdf", "it is an HDF5 file"),
    (b"{", "it is JSON"),
    (b"<", "it is XML"),
)


def what_it_is(start: bytes) -> str:
    """From the file's first bytes. Empty if they say nothing."""
    if not start:
        return "it is empty"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((meaning for sign, meaning in _SIGNS if text.startswith(sign)), "")
