"""The catalogue against its schema, and what a schema cannot say."""

import json
import re
from typing import get_args

import jsonschema
import pytest

from doctor.diagnosis import catalogue
from doctor.diagnosis.logs.kinds import FAMILIES, KINDS
from doctor.diagnosis.logs.rules import RULES
from probes.api.faults import FaultKind

SCHEMA = json.loads((catalogue.FOLDER / "schema.json").read_text("utf-8"))


def validate(data, name):
    jsonschema.validate(data, {**SCHEMA, "$ref": f"#/$defs/{name}"})


def test_every_file_is_read_and_fits_the_schema():
    assert sorted(FAMILIES) == sorted(path.stem for path in (catalogue.FOLDER / "errors").iterdir())
    validate(catalogue.FAULTS, "faults")
    for family in FAMILIES:
        validate(catalogue.errors(family), "errors")


@pytest.mark.parametrize(
    "kind",
    [{"wording": ["x"]}, {"wordings": "x"}, {"step_frames": ["/x/"]}, {"depth": "step"}, {"cases": [{"fix": "x"}]}],
)
def test_the_schema_refuses_a_mistake(kind):
    with pytest.raises(jsonschema.ValidationError):
        validate({"some-kind": kind}, "errors")


def test_names_refer_to_something():
    ids = {kind.id for kind in KINDS}
    assert len(ids) == len(KINDS)
    assert {*RULES, *(name for kind in KINDS for name in kind.explains)} <= ids
    assert {*catalogue.GRAPH_FAULTS, *catalogue.PROGRAM_FAULTS} <= set(get_args(FaultKind))


def test_a_log_never_claims_that_something_was_checked():
    texts = [text for kind in KINDS for one in (kind, *kind.cases) for text in one.texts.values()]
    assert [text for text in texts if re.search(r"\((checked|timed)\)", text)] == []


def test_a_log_and_a_run_give_the_same_words():
    (kind,) = (kind for kind in KINDS if kind.id == "scaler-with-bfloat16")
    entry = catalogue.PROGRAM_FAULTS["scaler-with-bfloat16"]
    assert (kind.texts["title"], kind.texts["cause"]) == (entry.title, entry.cause)
