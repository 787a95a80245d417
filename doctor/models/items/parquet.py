"""Parquet, a batch of rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from doctor.models.items.table import Table, library
from doctor.wording import gist
from matrix.errors import UsageError

_HEAD_ROWS, _MOST_ROWS, _BATCH_BYTES = 16, 8192, 8 << 20


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    arrow, parquet = (library(module, f"reading {path}") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with open(path, "rb") as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"cannot read {path}: it is cut off or damaged ({gist(str(error), 120)}).") from None


def _rows(path: str, names: Sequence[str], most: int = _MOST_ROWS) -> Iterator[Sequence[Any]]:
    with _opened(path) as file:
        group = file.metadata.row_group(0) if file.metadata.num_rows else None
        fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) if group else 1
        for batch in file.iter_batches(min(max(fitting, 1), most), columns=list(set(names)), use_threads=False):
            yield from zip(*(batch.column(name).to_pylist() for name in names), strict=True)


def _class_names(feature: Any) -> Sequence[str]:
    """Of a feature as the ``datasets`` library describes it."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    return (feature.get("names") or _class_names(feature.get("feature"))) if isinstance(feature, dict) else ()


def read_parquet(path: str) -> Table:
    with _opened(path) as file:
        columns, metadata = file.schema_arrow.names, file.schema_arrow.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    head = [row for _, row in zip(range(_HEAD_ROWS), _rows(path, columns, _HEAD_ROWS), strict=False)]
    class_names = {name: _class_names(feature) for name, feature in features.items()}
    return Table(columns, head, lambda positions: _rows(path, [columns[at] for at in positions]), True, class_names)
