"""Which columns of a table hold the text, its pair, the file and the label."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.models.items.table import Table
from doctor.wording import listed, some
from matrix.errors import UsageError, suggestion
from probes.tasks.labels import number_in

ROLES = ("text", "pair", "file", "label")
_FIRST_OF_PAIR = re.compile("query|queries|question|premise|anchor|q|(sentence|text|question|sent|s)(1|a)")
_SECOND_OF_PAIR = re.compile(
    "passage|document|doc|context|answer|candidate|response|hypothesis|textpair|(sentence|text|question|sent|s)(2|b)"
)
#: These are as often a label's value, so they count only beside the first of a pair.
_ONLY_IN_PAIR = re.compile("positive|pos|pair")
_TEXT = re.compile(
    "(text|sentence|content|body|review|prompt|input|message|tweet|comment|utterance|caption|token|word)s?"
)
_MEDIA = "image|img|picture|photo|audio|wav|sound|recording|clip"
_FILE = re.compile(f"(({_MEDIA})(file)?|file)(name|path)?s?|paths?")
_LABEL = re.compile("(label|goldlabel|gold|nertag)s?")
_OTHER_LABEL = re.compile(
    "class(name|id)?|category|target|score|relevance|relevant|sentiment|similarity|rating|intent|y|tags?|entities"
    "|label(name|text|id)|isduplicate|groundtruth"
)
_TRANSCRIPT = re.compile("transcript(ion)?s?|text|sentence|reference")
_USUAL = (_FIRST_OF_PAIR, _SECOND_OF_PAIR, _TEXT, _FILE, _LABEL, _OTHER_LABEL, _TRANSCRIPT)
LONGEST_NAME = 60
_FEW_ROWS = 10


class Wanted(NamedTuple):
    """What the model can use of a table."""

    #: "text" or "file".
    role: str = "text"
    takes_pairs: bool = True
    #: It ranks passages for a query, so a second text is expected.
    ranks: bool = False
    takes_transcripts: bool = False
    #: By role: the column that the user named, or nothing if they want none.
    named: Mapping[str, str] = {}


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """``--columns text=query,pair=passage``."""
    named = {}
    for part in (part for text in texts for part in re.split(r",\s*(?=\w+=)", text)):
        role, equals, column = part.partition("=")
        if not equals or role.strip().lower() not in ROLES:
            raise UsageError(f"--columns takes ROLE=COLUMN, where a role is {listed(ROLES, 'or')}, and got '{part}'.")
        named[role.strip().lower()] = column.strip()
    return named


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _spellings(name: str) -> list[str]:
    """The whole name, and then what a name such as ``review_text`` or ``Customer Review`` ends in."""
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if words and words[0].startswith(("pred", "model")):  # an earlier answer is no label
        return [plain_name(name)]
    if len(words) == 2 and words[1] == "text" and words[0] not in ("label", "raw"):
        return [plain_name(name), *words]
    return [plain_name(name), *words[-1:]] if 1 < len(words) <= 3 else [plain_name(name)]


def is_usual(name: str) -> bool:
    return any(pattern.fullmatch(plain_name(name)) for pattern in _USUAL)


class _Chooser:
    def __init__(self, table: Table, wanted: Wanted, source: str) -> None:
        self._table, self._wanted, self._source = table, wanted, source
        self.chosen = {role: self._position(name) for role, name in wanted.named.items() if name}

    def _position(self, name: str) -> int:
        columns = self._table.columns
        for alike in (str.strip, plain_name):
            if found := [position for position, column in enumerate(columns) if alike(column) == alike(name)]:
                return found[0]
        if name.isdigit() and 0 < int(name) <= len(columns):
            return int(name) - 1
        hint = suggestion(name, columns, f"It has: {some(columns, 12)}.")
        raise UsageError(f"{self._source} has no column '{name}'. {hint}")

    def _free(self) -> list[int]:
        return [position for position in range(len(self._table.columns)) if position not in self.chosen.values()]

    def _holds_words(self, position: int) -> bool:
        cells = [row[position] for row in self._table.head if position < len(row) and row[position] not in (None, "")]
        return not cells or any(cell != [] and number_in(cell) is None for cell in cells)

    def _is_constant(self, position: int) -> bool:
        cells = [str(row[position : position + 1]) for row in self._table.head]
        return len(cells) > _FEW_ROWS and len(set(cells)) == 1

    def _matching(self, *patterns: re.Pattern[str], words: bool = True) -> list[int]:
        """Those whose whole name is such a one, or else those of which a part is."""
        free = [position for position in self._free() if not words or self._holds_words(position)]
        for part in range(3):
            found = []
            for position in free:
                name = self._table.columns[position]
                spelt = _spellings(name)[part : part + 1] if not (part and is_usual(name)) else ()
                found += [position for one in spelt if any(pattern.fullmatch(one) for pattern in patterns)]
            if found:
                return found
        return []

    def _unclear(self, role: str, candidates: Sequence[int]) -> UsageError:
        names = [self._table.columns[position] for position in candidates or self._free()] or ["NAME"]
        flag = f"{role}={names[0] if candidates else 'NAME'}"
        flag += ",pair=NAME" if role == "text" and self._wanted.ranks else ""
        has = f"It could be {listed(map(repr, names[:8]), 'or')}" if candidates else f"It has: {some(names, 12)}"
        headless = "" if self._table.has_header else " If the first row is no header, give numbers, as in text=1."
        return UsageError(
            f"cannot tell which column of {self._source} holds the {role}. {has}. Say so with --columns {flag}."
            + headless.replace("text=", f"{role}=")
        )

    def _take(self, role: str, candidates: Sequence[int]) -> None:
        if role in self._wanted.named or role in self.chosen:
            return
        if len(candidates) > 1:
            raise self._unclear(role, candidates)
        if candidates:
            self.chosen[role] = candidates[0]

    def _unnamed_words(self) -> list[int]:
        """Columns of words under names that say nothing, or that are not those of ids and labels."""
        labels = self._matching(_LABEL, _OTHER_LABEL, words=False)
        free = [position for position in self._free() if self._holds_words(position) and position not in labels]
        return [
            one
            for one in free
            if not re.fullmatch("|[a-z]?id|idx|index|uuid", _spellings(self._table.columns[one])[-1])
        ]

    def _texts(self) -> None:
        # Only for a ranker is it usual that every row has the same first text.
        first = [one for one in self._matching(_FIRST_OF_PAIR) if self._wanted.ranks or not self._is_constant(one)]
        if self._wanted.takes_pairs and "text" not in self._wanted.named and first:
            named_second = self._matching(_SECOND_OF_PAIR, _ONLY_IN_PAIR) or self._matching(_TEXT)
            if "pair" in self.chosen or (second := [position for position in named_second if position not in first]):
                self._take("text", first)
                self._take("pair", [] if "pair" in self.chosen else second)
        self._take("text", self._matching(_TEXT, _FIRST_OF_PAIR, _SECOND_OF_PAIR))
        lacks_pair = "text" in self.chosen and "pair" not in (*self.chosen, *self._wanted.named)
        if self._wanted.ranks and lacks_pair and (others := self._unnamed_words()):
            raise self._unclear("pair", others)

    def choose(self) -> dict[str, int]:
        role = self._wanted.role
        if role == "text":
            self._texts()
        else:
            self._take(role, self._matching(_FILE))
        if role not in self.chosen:
            others = self._unnamed_words()
            if len(others) != 1 or not self._table.has_header:
                raise self._unclear(role, others if self._table.has_header else [])
            self.chosen[role] = others[0]
        if "pair" in self.chosen and not self._wanted.takes_pairs:
            raise UsageError("--columns names a pair, and this model takes none.")
        transcripts = self._matching(_TRANSCRIPT) if self._wanted.takes_transcripts else []
        labels = self._matching(_LABEL, words=False) or self._matching(_OTHER_LABEL, words=False)
        self._take("label", transcripts or labels)
        return {one: self.chosen[one] for one in (role, "pair", "label") if one in self.chosen}


def choose_columns(table: Table, wanted: Wanted, source: str) -> dict[str, int]:
    """By role, the position of its column."""
    if other := {"text", "file"}.intersection(wanted.named) - {wanted.role}:
        raise UsageError(f"--columns names a {other.pop()}, and this model takes a {wanted.role} from each row.")
    return _Chooser(table, wanted, source).choose()
