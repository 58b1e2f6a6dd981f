"""A table's schema as it travels to the sites, and the rules for matching names and categories."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Literal

import msgspec
import xxhash

from covey.errors import first_of
from covey.tabular.numbers import MARKS, NUMBER_MARKS, is_plain

MAX_COLUMNS = 4096
MAX_CATEGORIES = 1024  # that a job lists for one column
MOST_FOUND = 128  # the most categories that are told of, in a column that lists none
TEXT_BYTES = 62  # of a category in UTF-8. A longer one ends in a hash of the rest.
YES, NO = {"yes", "y", "true", "t", "1", "ja"}, {"no", "n", "false", "f", "0", "nein"}

Text = Annotated[str, msgspec.Meta(max_length=1000, pattern=r"^[^\x00]*$")]
TextList = Annotated[list[Text], msgspec.Meta(max_length=MAX_COLUMNS)]
Kind = Literal["number", "category", "date", "text"]
Sign = Literal[".", ","]
Order = Literal["dmy", "mdy"]
_PAIRS = re.compile(r"(?:([a-z])\1[ /]?|([a-z])/\2 ?)+")  # as in a genotype
_SHORT_WORDS = {"m", "f", "w", "y", "n", "t", "j", "x", "no", "ja", "si", "sí", "ok", "ii"}


class Frozen(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Column(Frozen, frozen=True):
    """How one column is read. No model uses a `date` or a `text`.

    `missing` has further marks that stand for no value. A `unit` may stand beside each number.
    `order` says whether a date such as 01/02/2024 begins with its day or its month.
    """

    kind: Kind
    categories: Annotated[list[Text], msgspec.Meta(max_length=MAX_CATEGORIES)] | None = None
    range: tuple[float, float] | None = None
    missing: TextList = []
    unit: Text = ""
    order: Order | None = None

    def __post_init__(self) -> None:
        if self.range and not 0 < self.range[1] - self.range[0] < math.inf:
            raise ValueError("a range is [low, high], with two different and finite numbers")
        if (self.range and self.kind != "number") or (self.categories and self.kind != "category"):
            raise ValueError("only a number has a range, and only a category has categories")
        if self.unit and self.kind != "number":
            raise ValueError("only a number has a unit")
        if self.order and self.kind != "date":
            raise ValueError("only a date has an order")
        if len(set(map(cased_key, self.categories or ()))) < len(self.categories or ()):
            raise ValueError("a category is listed twice")

    @property
    def marks(self) -> set[str]:
        """The keys of all texts that mean a missing value, except those listed as categories."""
        usual = NUMBER_MARKS if self.kind in ("number", "date") else MARKS
        return {*usual, *map(text_key, self.missing)} - set(map(text_key, self.categories or ()))


ColumnsByName = Annotated[dict[Text, Column], msgspec.Meta(max_length=MAX_COLUMNS)]


class Notation(Frozen, frozen=True):
    """How a file is written: its columns' names, its decimal sign, and which sheet to read.

    A row just under the header is skipped if it has a cell that is listed in `subheader`.
    """

    header: TextList | None = None
    decimal: Sign | dict[Text, Sign] | None = None
    sheet: Text | None = None
    subheader: TextList | None = None

    def decimal_at(self, site: str) -> Sign | None:
        if not isinstance(self.decimal, dict):
            return self.decimal
        return {text_key(name): sign for name, sign in self.decimal.items()}.get(text_key(site))


class Schema(Frozen, frozen=True):
    """The columns to read, and how. A number out of range is an error, unless `clip` is set."""

    columns: ColumnsByName
    notation: Notation = Notation()
    clip: bool = False

    def of_kind(self, *kinds: Kind) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.kind in kinds}

    def covers(self, other: "Schema") -> bool:
        """Whether cells that were read with this schema have all that `other` would read."""
        is_alike = (self.notation, self.clip) == (other.notation, other.clip)
        return is_alike and all(self.columns.get(n) == c for n, c in other.columns.items())


@functools.lru_cache(2 * MAX_COLUMNS)
def name_key(name: str) -> str:
    """A key for matching column names, which ignores case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def spelled(cell: str) -> str:
    """A category as it is shown: with tidy spaces, and with 1.0 as 1."""
    text = " ".join(unicodedata.normalize("NFC", cell).replace("\0", "").split())
    if number := re.fullmatch(r"(-?\d+)(?:,00?|\.0+|,(?!\d{3}$|0+$)(\d+))", text):
        return f"{number[1]}.{number[2]}" if number[2] else number[1]
    if len(encoded := text.encode()) <= TEXT_BYTES:
        return text
    start = encoded[: TEXT_BYTES - 9].decode(errors="ignore")
    return f"{start}~{xxhash.xxh32_hexdigest(text.casefold().encode())}"


@functools.lru_cache(2**14)
def cased_key(cell: str) -> str:
    """A key for matching the spellings of a category, which keeps letter case."""
    key = spelled(unicodedata.normalize("NFKC", cell))
    return key[:-1] if key.endswith(".") and key[:-1].replace(" ", "").isalpha() else key


def text_key(cell: str, cased: Collection[str] = ()) -> str:
    """A key for matching the spellings of a category. Only those in `cased` keep their case."""
    key = cased_key(cell)
    return key if key.casefold() in cased else key.casefold()


def cased_among(categories: Iterable[str] | None) -> frozenset[str]:
    """The keys of the categories that differ from another only in case."""
    counts = Counter(key.casefold() for key in set(map(cased_key, categories or ())))
    return frozenset(key for key, count in counts.items() if count > 1)


def codes_in_doubt(sites: Iterable[Iterable[str]], marks: Collection[str] = ()) -> list[str]:
    """The short codes that differ only in case and may be distinct, as AA and Aa, or mM and mm.

    One site writing all in capitals and another none raises no doubt, but mixed case does.
    """
    own = [{key for key in map(cased_key, texts) if _is_code(key.casefold())} for texts in sites]
    codes = set[str]().union(*own)
    mixed = {code.casefold() for code in codes if code.lower() != code != code.upper()}
    doubtful = (cased_among(codes) & mixed).union(*map(cased_among, own)).difference(marks)
    return sorted(code for code in codes if code.casefold() in doubtful)


def case_in_doubt(column: str, codes: list[str]) -> str:
    return (
        f"`{column}` has {first_of(codes)}, where letter case may matter. In [columns], list its "
        "`categories`: each spelling to keep them apart, or only one to merge them."
    )


def _is_code(key: str) -> bool:
    is_short = len(key) <= 2 and key.isalpha()
    return bool(is_short or _PAIRS.fullmatch(key)) and key not in _SHORT_WORDS


def in_order(categories: list[str]) -> list[str]:
    """Sort categories: numbers by their value, and then the rest alphabetically."""

    def rank(text: str) -> tuple[float, str, str]:
        return float(text) if is_plain(text) else float("inf"), text.casefold(), text

    return sorted(categories, key=rank)
