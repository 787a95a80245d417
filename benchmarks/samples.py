"""Real inputs that need no download: sentences from Python's own manual, and crops of scikit-image's pictures."""

from __future__ import annotations

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
from PIL import Image

_PICTURES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "hubble_deep_field.jpg"),
    *("retina.jpg", "ihc.png", "camera.png", "brick.png", "grass.png", "coins.png"),
)


def sentences(number: int, unseen: bool = False) -> list[str]:
    """Of about 32 tokens at most. The unseen ones are none of the others."""
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){11,24}\.", prose)))
    random.Random(0).shuffle(found)
    assert len(found) >= 2 * number
    return found[unseen::2][:number]


def crops(number: int, unseen: bool = False) -> list[Image.Image]:
    chance, found = random.Random(unseen), []
    for _ in range(number):
        picture = Image.open(Path(skimage.data.__file__).parent / chance.choice(_PICTURES)).convert("RGB")
        side = chance.randint(min(picture.size) // 2, min(picture.size))
        left, top = (chance.randint(0, size - side) for size in picture.size)
        found.append(picture.crop((left, top, left + side, top + side)).resize((256, 256)))
    return found


def write(folder: Path, pictures: bool, number: int) -> Path:
    """As ``--inputs`` takes them."""
    if not pictures:
        (folder / "texts.txt").write_text("\n".join(sentences(number)), encoding="utf-8")
        return folder / "texts.txt"
    (folder / "pictures").mkdir(exist_ok=True)
    for position, picture in enumerate(crops(number)):
        picture.save(folder / "pictures" / f"{position:03}.png")
    return folder / "pictures"
