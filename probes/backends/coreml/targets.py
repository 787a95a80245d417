"""The systems that a package can be made for. Each goes by the number of the iOS release of its year."""

from __future__ import annotations

import platform
from typing import NamedTuple

#: The first with ML programs, with palettes, and with palettes of 3 bits.
PROGRAMS, PALETTES, THREE_BITS = 15, 16, 18


class Release(NamedTuple):
    macos: int
    watchos: int
    #: The first coremltools that knows it, and the version that its packages carry.
    coremltools: int
    specification: int


RELEASES = {
    13: Release(10, 6, 4, 4),
    14: Release(11, 7, 4, 5),
    15: Release(12, 8, 5, 6),
    16: Release(13, 9, 6, 7),
    17: Release(14, 10, 7, 8),
    18: Release(15, 11, 8, 9),
    26: Release(26, 26, 9, 10),
}
NAMES = {
    name: number
    for number, release in RELEASES.items()
    for name in (f"iOS{number}", f"macOS{release.macos}", f"watchOS{release.watchos}", f"tvOS{number}")
}


def title(target: int) -> str:
    return f"iOS{target} (macOS{RELEASES[target].macos})"


def palettes(target: int) -> list[int]:
    """The sizes that it has, in bits."""
    return [bits for bits in (1, 2, 3, 4, 6, 8) if target >= (THREE_BITS if bits == 3 else PALETTES)]


def of_specification(version: int) -> int:
    return min((number for number, release in RELEASES.items() if release.specification >= version), default=26)


def newest_known(coremltools: int) -> int:
    """The newest that this major release of coremltools can convert for."""
    return max(number for number, release in RELEASES.items() if release.coremltools <= max(coremltools, 4))


def newest_here() -> int:
    """The newest whose packages this machine can run. 0 off macOS."""
    major = int(platform.mac_ver()[0].partition(".")[0] or 0)
    return max((number for number, release in RELEASES.items() if release.macos <= major), default=0)
