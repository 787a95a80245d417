"""The systems that a package can be made for. Each goes by the number of the iOS release of its year."""

from __future__ import annotations

import platform

#: The first with ML programs, with palettes, and with palettes of 3 bits.
PROGRAMS, PALETTES, THREE_BITS = 15, 16, 18
#: For each, its macOS, its watchOS, and the first release of coremltools that knows it.
RELEASES = {
    13: (10, 6, 4),
    14: (11, 7, 4),
    15: (12, 8, 5),
    16: (13, 9, 6),
    17: (14, 10, 7),
    18: (15, 11, 8),
    26: (26, 26, 9),
}
NAMES = {
    name: number
    for number, (mac, watch, _) in RELEASES.items()
    for name in (f"iOS{number}", f"macOS{mac}", f"watchOS{watch}", f"tvOS{number}")
}


def title(target: int) -> str:
    return f"iOS{target} (macOS{RELEASES[target][0]})"


def palettes(target: int) -> list[int]:
    """The sizes that it has, in bits."""
    return [bits for bits in (1, 2, 3, 4, 6, 8) if target >= (THREE_BITS if bits == 3 else PALETTES)]


def newest_here() -> int:
    """That this machine can run. 0 off macOS."""
    major = int(platform.mac_ver()[0].partition(".")[0] or 0)
    return max((number for number, (mac, *_) in RELEASES.items() if mac <= major), default=0)
