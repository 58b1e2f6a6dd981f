"""What a job says of a table. It travels to the sites, whose own code does the reading."""

import math
import re
import unicodedata
from typing import Annotated, Literal

import msgspec
import xxhash

from covey.tables.numbers import is_plain

MAX_COLUMNS = 4096
MAX_CATEGORIES = 1024  # that a job lists for one column
MOST_FOUND = 128  # categories that a site tells of, in a column whose own are not listed
TEXT_BYTES = 62  # of a category in UTF-8. A longer one ends in a hash of the rest.

Text = Annotated[str, msgspec.Meta(max_length=1000, pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], msgspec.Meta(max_length=MAX_COLUMNS)]
Kind = Literal["number", "category", "text"]
Sign = Literal[".", ","]


class Fixed(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Column(Fixed, frozen=True):
    """No model uses `text`. `missing` has further marks that stand for no value."""

    kind: Kind
    categories: Annotated[list[Text], msgspec.Meta(max_length=MAX_CATEGORIES)] | None = None
    range: tuple[float, float] | None = None
    missing: Texts = []

    def __post_init__(self) -> None:
        if self.range and not 0 < self.range[1] - self.range[0] < math.inf:
            raise ValueError("a range is [low, high], with two different and finite numbers")
        if (self.range and self.kind != "number") or (self.categories and self.kind != "category"):
            raise ValueError("only a number has a range, and only a category has categories")
        if len(set(map(text_key, self.categories or ()))) < len(self.categories or ()):
            raise ValueError("a category is listed twice")


class Notation(Fixed, frozen=True):
    """What a file may leave open: its columns' names, its decimal sign, and which sheet."""

    header: Texts | None = None
    decimal: Sign | dict[Text, Sign] | None = None
    sheet: Text | None = None

    def decimal_at(self, site: str) -> Sign | None:
        if not isinstance(self.decimal, dict):
            return self.decimal
        return {text_key(name): sign for name, sign in self.decimal.items()}.get(text_key(site))


class Schema(Fixed, frozen=True):
    """A number outside its range is an error, unless the job will `clip` it."""

    columns: Annotated[dict[Text, Column], msgspec.Meta(max_length=MAX_COLUMNS)]
    notation: Notation = Notation()
    clip: bool = False

    def of_kind(self, *kinds: Kind) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.kind in kinds}


def name_key(name: str) -> str:
    """The same for names of columns that differ in case, spaces or underscores."""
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


def text_key(cell: str) -> str:
    """The same for all spellings of a category."""
    key = spelled(unicodedata.normalize("NFKC", cell)).casefold()
    return key[:-1] if key.endswith(".") and key[:-1].replace(" ", "").isalpha() else key


def in_order(categories: list[str]) -> list[str]:
    """Numbers by their value, and then the rest by their letters."""

    def rank(text: str) -> tuple[float, str]:
        return float(text) if is_plain(text) else float("inf"), text.casefold()

    return sorted(categories, key=rank)
