"""Lines of Python that use a result, and run as they stand."""

import os

import numpy as np

from doctor.models.dataset import Dataset
from doctor.wording import literal
from probes.api.tasks import PICTURE, TEXT, Processing
from probes.runtime import npz
from probes.tasks import RANKING

_FEW_VALUES = 6
_NUMPY = "import numpy as np\n"


def _array(values: np.ndarray) -> str:
    """Of the same shape. A few integers may be sizes, so they stay. The largest is as valid an id as any."""
    if values.dtype.kind in "US":
        return f'np.full({values.shape}, "text")'
    if values.dtype.kind in "iub" and 0 < values.size <= _FEW_VALUES:
        return f"np.array({values.tolist()}, {values.dtype.name!r})"
    filler = values.max().item() if values.dtype.kind in "iub" and values.size else 1
    return f"np.full({values.shape}, {filler}, {values.dtype.name!r})"


def _item(dataset: Dataset, processing: Processing) -> tuple[str, str]:
    """The import that it needs, and an item. None of the user's texts goes into a report."""
    if processing.reads == TEXT:
        return "", '("a query", "a passage")' if dataset.unit == "pair" or (
            processing.task == RANKING and dataset.unit != TEXT
        ) else '"a text"'
    if dataset.unit == processing.reads and os.path.isfile(dataset.samples[0].name):
        return literal(dataset.samples[0].name)
    silence = f'np.zeros({processing.encoding.get("rate")}, "float32")'
    return _NUMPY, 'np.zeros((480, 640, 3), "uint8")' if processing.reads == PICTURE else silence


def usage(dataset: Dataset, processing: Processing, takes_any_item: bool) -> tuple[str, str]:
    """The lines before the model is loaded, and those after."""
    if processing.reads and dataset.timed_generation:
        imports, item = _item(dataset, processing)
        return imports, f"texts = model.generate([{item}], max_new_tokens=32)"
    if processing.reads and not processing.problem and takes_any_item:
        imports, item = _item(dataset, processing)
        return imports, f"answers = model.predict([{item}])"
    call = npz.load(dataset.samples[0].inputs)
    if dataset.timed_generation:
        del call["continuation"]
    arrays = "".join(f"    {name!r}: {_array(values)},\n" for name, values in call.items())
    return _NUMPY, f"inputs = {{\n{arrays}}}\noutputs = model(**inputs)"
