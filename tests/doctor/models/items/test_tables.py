"""A table gives the same items however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import tracemalloc
import zipfile
from pathlib import PurePosixPath

import pyarrow
import pyarrow.parquet
import pytest

from doctor.models.inputs import Inputs
from doctor.models.items import folders, records
from doctor.models.items.sampling import Item, draw
from matrix.errors import UsageError

HEADER = ["query", "passage", "label"]
ROWS = [
    ["what is a café?", 'A place; "small", and warm.', 1],
    ["what is a café?", "Two lines,\nand a | bar.", 0],
    ["who won", "42", 0],
    ["who won", "Nobody did.", 1],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
PAIRS = sorted(Item((query, passage), str(label)) for query, passage, label in ROWS)


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def parquet(rows, metadata=None):
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "x")
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def items(name, content, columns=(), most=100, **needs):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        inputs = Inputs(str(tmp_path / name), columns=[columns] if columns else ())
        assert inputs.are_rows
        return inputs.rows(inputs.wanted(**needs), most, most)

    return items


CLEAN = delimited([HEADER, *ROWS])
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": delimited([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "tabs.csv": delimited([HEADER, *ROWS], delimiter="\t"),
    "bars.txt": delimited([HEADER, *ROWS], delimiter="|"),
    "table.txt": CLEAN,
    "quoted.csv": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "escapes.csv": delimited([HEADER, *ROWS], doublequote=False, escapechar="\\"),
    "escapes.tsv": delimited(
        [HEADER, *ROWS], delimiter="\t", doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL
    ),
    "only-escapes.csv": delimited([["Title"], HEADER, *ROWS], escapechar="\\", quoting=csv.QUOTE_NONE),
    "mac.csv": CLEAN.replace("\r\n", "\r"),
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "wide.csv": CLEAN.encode("utf-16"),
    "big-endian.csv": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "windows.csv": CLEAN.encode("cp1252"),
    "UPPER.CSV": delimited([[" Query", "PASSAGE ", "Label"], *ROWS]),
    "title.csv": delimited([["Search test set"], ["Text", "", ""], [], HEADER, *ROWS]),
    "hint.csv": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "blank.csv": delimited([HEADER, [], ROWS[0], ["", "", ""], *ROWS[1:], [" "]]),
    "trailing.csv": delimited([[*row, "", ""] for row in (HEADER, *ROWS)]),
    "index.csv": delimited([["", *HEADER[::-1]], *([number, *row[::-1]] for number, row in enumerate(ROWS))]),
    "floats.csv": delimited([HEADER, *([*row[:2], float(row[2])] for row in ROWS)]),
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "lines.jsonl": LINES,
    "lines.json": f"\n{LINES}\n".replace("\n", "\r\n").encode("utf-16"),
    "lines.txt": LINES,
    "list.json": json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lists.json": json.dumps({name: [record[name] for record in RECORDS] for name in HEADER}),
    "columns.json": json.dumps({name: {at: record[name] for at, record in enumerate(RECORDS)} for name in HEADER}),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": HEADER, "index": [0, 1, 2, 3], "data": ROWS}),
    "table.parquet": parquet(RECORDS),
    "parquet.csv": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_it(read, name):
    found = read(name, SAVED[name])
    assert (sorted(found.drawn), found.total) == (PAIRS, 4)
    assert found.found_in.lower() == "from columns query, passage, label"
    assert found.drawn == read("again.csv", CLEAN).drawn


@pytest.mark.parametrize("text", ["in C:\\", 'say \\"hi\\" now', 'print("a\\n")', "a \\, b \\d", "\\\\server"])
def test_a_backslash_that_escapes_nothing_stays(read, text):
    found = read("t.csv", delimited([["text", "label"], [text, 1], ["other", 0]]))
    assert sorted(found.drawn) == sorted([Item(text, "1"), Item("other", "0")])


@pytest.mark.parametrize(("encoding", "shown"), [("mac_roman", "cafŽ?"), ("cp850", "caf\u201a?"), ("cp1252", "café?")])
def test_a_code_page_is_named_with_a_word_to_judge_it_by(read, encoding, shown):
    assert f"Windows-1252, with words such as {shown!r}" in read("t.csv", CLEAN.encode(encoding)).doubt
    assert not read("t.csv", CLEAN.encode("utf-16")).doubt


@pytest.mark.parametrize("name", ["list.json", "wrapped.json"])
def test_large_json_is_streamed(read, monkeypatch, name):
    monkeypatch.setattr(records, "_LARGE", 10)
    assert sorted(read(name, SAVED[name]).drawn) == PAIRS


@pytest.mark.parametrize(
    ("content", "columns", "origin", "first"),
    [
        ("id,title,text,label,label_text\n1,Hi,Good day,1,pos\n", "", "text, label", ("Good day", "1")),
        ("Sentence 1,sentence_2,score\na b,c d,3.5\n", "", "Sentence 1, sentence_2, score", (("a b", "c d"), "3.5")),
        ("Customer Review,stars\nGood day,5\n", "", "Customer Review", ("Good day", None)),
        ("nr,inhalt\n1,Guten Tag\n", "", "inhalt", ("Guten Tag", None)),
        ("Reviews\ntext\nGood day\n", "", "text", ("Good day", None)),
        ("Reviews,\nheadline,stars\nGood day,5\n", "", "headline", ("Good day", None)),
        ("text,predicted_label,gold\nGood day,0,1\n", "", "text, gold", ("Good day", "1")),
        ("text,label\nGood day,version 2.0\n", "", "text, label", ("Good day", "version 2.0")),
        ("tokens,tags\n\"['Al', 'sat']\",\"[1, 0]\"\n", "", "tokens, tags", ("Al sat", [1, 0])),
        ("Category,Reviews\ntext,label\nGood day,1\n", "", "text, label", ("Good day", "1")),
        ("Feedback\n" + "Good day\n" * 5, "", "Feedback", ("Good day", None)),
        ("| text | label |\n|---|:-:|\n| Good day | 1 |\n", "", "text, label", ("Good day", "1")),
        ("text\nWell, then\n", "", "text", ("Well, then", None)),
        ('text\tlabel\n"Open quote\t1\n', "", "text, label", ('"Open quote', "1")),
        ("a,b,c\nx y,z w,k\n", "text=b,label=C", "b, c", ("z w", "k")),
        ("great film,positive\n", "text=1,label=2", "1, 2", ("great film", "positive")),
        ("query,passage,label\nq,p,1\n", "text=passage,label=", "passage", ("p", None)),
    ],
)
def test_columns(read, content, columns, origin, first):
    found = read("t.csv", content, columns)
    assert (found.found_in.partition(" ")[2].partition(" ")[2], found.drawn) == (origin, [first])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "text,sentence\na b,c d\n", "--columns text=text"),
        ("t.csv", "left,right\na b,c d\n", "--columns text=NAME"),
        ("t.csv", "text,score,rating\na,1,2\n", "--columns label=score"),
        ("t.csv", "great film,positive\ndull film,negative\nfine,positive\n", "text=1"),
        ("t.csv", "text,label\nWell, then,1\n", "line 2 has 3 cells"),
        ("t.csv", 'text,label\nfine,1\n"open,1\nnext,0\n', "line 3: a quote"),
        ("t.csv", "headline,kind\nfirst one,news\nsecond one,review\nthird one,news\n", "--columns text=NAME"),
        ("t.csv", 'text,label\n"a "b" c",1\n', "line 2: a quote"),
        ("t.jsonl", '{"query": "q", "passage": ["one text", "another text"]}', "several texts"),
        ("t.json", '[["good film", "pos"], ["dull film", "neg"]]', "--columns text=1"),
        ("t.json", '{"text": ["a", "b"], "label": [1]}', "differ in length"),
        ("t.jsonl", '// exported\n{"text": "a"}', "not JSON"),
        ("t.csv", "query,text\n" + "NO_QUERY,Good day\n" * 11, "'query' or 'text'"),
        ("t.txt", "Good day,1\n" * 6, "text=1"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "", "empty"),
        ("t.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        ("t.csv", "<!DOCTYPE html><html>", "web page"),
        ("t.csv", gzip.compress(b"text\na"), "compressed"),
        ("t.xlsx", zipped("xl/workbook.xml"), "Excel"),
        ("t.txt", b"\x89PNG\r\n", "picture"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": \n', "line 3"),
        ("t.json", '[{"text": "a"},', "not JSON"),
        ("t.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "train, test"),
        ("t.parquet", parquet(RECORDS)[:-20], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 24 else "",
)
def test_refusals_name_the_cause(read, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(name, content)


def test_a_ranker_does_not_drop_a_second_text_in_silence(read):
    with pytest.raises(UsageError, match="pair=hit"):
        read("t.csv", "query,hit\na b,c d\n", ranks=True)


def test_stray_quotes_merge_no_rows(read):
    assert read("t.tsv", 'text\tlabel\n"Opens\t1\nbetween\t0\ncloses"\t1\n').total == 3


@pytest.mark.parametrize(
    "lines",
    [
        ["Text", "Well, then", "[laughs] No, sir", "{x} marks it", "Yes, a question"],
        ["Hello, world", "Yes, text", "Well, no"],
        ["a dog on a beach, photo", "a cat, painting"],
        ['["Hello"] he said', "and left"],
    ],
)
def test_plain_lines_stay_whole(read, lines):
    assert sorted(item.value for item in read("t.txt", "\n".join(lines)).drawn) == sorted(lines)


def test_files_count_from_the_table_and_may_be_in_it(read, tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / "a.wav").write_bytes(b"")
    found = read("t.csv", "file_name,transcription\nclips\\a.wav,hello\n", role="file", takes_transcripts=True)
    assert found.drawn == [(str(tmp_path / "clips/a.wav"), "hello")]
    with pytest.raises(UsageError, match=r"names the file b\.wav"):
        read("t.csv", "path\nb.wav\n", role="file")
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    found = read("t.parquet", parquet([{"image": {"bytes": b"x", "path": "a"}, "label": 1}], features), role="file")
    assert (found.drawn, found.label_names) == ([(b"x", "1")], ["cat", "dog"])


def test_a_sample_is_from_all_over_and_the_same_in_any_order():
    items = [Item(f"text {number}", str(number // 2500)) for number in range(10_000)]
    found = draw(items, 100)
    assert (found.total, len(set(found.drawn))) == (10_000, 100)
    assert min(sum(item.label == label for item in found.drawn) for label in "0123") > 10
    assert draw(random.Random(0).sample(items * 2, 20_000), 100).drawn == found.drawn


def test_a_query_keeps_several_passages_and_its_rare_hit():
    items = [Item((f"q{query}", f"p{at}"), str(int(at == 700))) for at in range(1000) for query in range(40)]
    drawn = draw(items, 64).drawn
    assert len({item.value[0] for item in drawn}) == sum(item.label == "1" for item in drawn) == 8


def test_memory_does_not_grow_with_the_table(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"{'word ' * 100}{at},1\n" for at in range(80_000)))
    inputs = Inputs(str(tmp_path / "t.csv"))
    tracemalloc.start()
    total, (_, peak) = inputs.rows(inputs.wanted(), 64, 64).total, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 80_000
    assert peak < (tmp_path / "t.csv").stat().st_size / 2


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("bus/a car/b train/c", ["bus", "car", "train"]),
        ("images/train/cat/a images/val/dog/b", ["cat", "dog"]),
        ("train/a val/b", []),
    ],
)
def test_the_level_of_folders_that_holds_the_classes(paths, labels):
    paths = list(map(PurePosixPath, paths.split()))
    assert folders.from_folder("", paths, paths, False, 9, 9).every_label == labels
