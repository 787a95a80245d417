"""Sample a table of a million rows in each format, against Python's own pass over the same rows as CSV."""

import csv
import json
import random
import statistics
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from timing import python, table, watched

ROWS, ROUNDS = 1_000_000, 3
SAMPLE = """
from doctor.models.inputs import Inputs
from doctor.models.items.rows import refuse_other_kinds
inputs = Inputs({!r})
refuse_other_kinds(inputs.path)
assert inputs.rows(inputs.wanted(), 128, 128).total == {}
"""
FLOOR = "import csv; assert sum(1 for _ in csv.reader(open({!r}, encoding='utf-8'))) == {} + 1"


def write(folder: Path) -> None:
    generator, words = random.Random(0), [f"wörd{number}" for number in range(5000)]
    rows = [
        {"query": f"query {at // 10}", "passage": " ".join(generator.choices(words, k=16)), "label": int(at % 10 == 0)}
        for at in range(ROWS)
    ]
    for name, separator in (("t.csv", ","), ("t.tsv", "\t")):
        with open(folder / name, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "t.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "t.parquet")


def measured(code: str) -> tuple[float, int]:
    runs = [watched(python(code)) for _ in range(ROUNDS)]
    return statistics.median(seconds for seconds, _, _ in runs), max(peak for _, peak, _ in runs)


with tempfile.TemporaryDirectory() as name:
    write(folder := Path(name))
    floor, _ = measured(FLOOR.format(str(folder / "t.csv"), ROWS))
    lines = []
    for path in sorted(folder.iterdir()):
        seconds, peak = measured(SAMPLE.format(str(path), ROWS))
        size = f"{path.stat().st_size / 1e6:.0f} MB"
        lines.append((path.suffix, size, f"{seconds:.1f} s", f"{seconds / floor:.1f}×", f"{peak / 1e6:.0f} MB"))
    table(("Format", "File", "Time", f"Of `csv.reader`'s {floor:.1f} s", "Peak"), *lines)
