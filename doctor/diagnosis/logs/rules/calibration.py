"""NNCF: statistics that were not collected, and calibration data that does not fit."""

import builtins
import re

from doctor.diagnosis.logs.kind import Rules
from doctor.diagnosis.logs.rules.commands import CALIBRATION
from doctor.diagnosis.logs.sightings import Problem
from doctor.wording import listed

#: Classes of items and of settings, which wrap no model.
_PLAIN = re.compile(
    r"(NoneType|ndarray|Tensor|Image(File)?|DataFrame|Series|Batch(Encoding|Feature)|[Nn]amespace|Path)$"
)


def _launcher(problem: Problem) -> dict[str, str]:
    if "accelerate" in problem.clues:
        return {
            "guess": "accelerate's mixed precision replaced forward on the model instance, which hides the model "
            "from NNCF's tracing. float16 itself is not the cause."
        }
    if problem.near("forthenode"):
        return {
            "guess": "The calibration data is empty or used up, or never reaches that node.",
            "fix": "Give a list of real samples, or leave the node out with ignored_scope. "
            "If forward was replaced on a torch model, undo that with `del model.forward`.",
            "command": CALIBRATION,
        }
    return {}


def _attributes(problem: Problem) -> dict[str, str]:
    names = listed(problem.all("name"))
    return {
        "title": f"{{owner}} lacks {names}, which calibration uses",
        "cause": f"The calibration transform uses {names} of an object of the class {{owner}}, which has no such "
        "attribute. It shows late, because the quantizer calls the transform.",
    }


RULES = {
    "statistics-not-collected": Rules(refine=_launcher),
    "wrapper-attributes": Rules(
        when=lambda values: not _PLAIN.search(values["owner"]) and values["owner"] not in dir(builtins),
        refine=_attributes,
    ),
}
