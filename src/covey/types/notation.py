"""Reading the notation of types."""

import difflib
import json
import re

from covey.errors import CoveyError, mistake
from covey.types.kinds import (
    DTYPES,
    PLAIN_NAME,
    Abstract,
    Federated,
    Function,
    Placement,
    PlacementType,
    Sequence,
    Struct,
    Tensor,
    Type,
)

MAX_DEPTH = 64
MAX_LENGTH = 10_000_000

_QUOTED = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_TOKEN = re.compile(rf"\s*({PLAIN_NAME}|{_QUOTED}|->|\.\.\.|\S|\Z)")


def parse(text: str) -> Type:
    """Reads a type from its notation, which is what `str` gives for a type.

    - Tensor: `int32`, `float32[?,784]` with an unknown size, or `str[...]` with an unknown rank.
    - Struct: `<int32,bool>`, or with names `<a=int32,"b c"=bool>`.
    - Sequence: `<float32[784],int64>*`.
    - Federated: `int32@SERVER`, `int32@CLIENTS`, or `{int32}@CLIENTS` if clients' values may
      differ.
    - Function: `(int32 -> bool)`, or `( -> int32)` with no parameter.
    - For signatures only: a type variable such as `T`, and `placement`.

    Args:
        text: The notation. It may nest at most 64 deep, and have at most 10 million characters.

    Examples:
        >>> rows = cv.types.parse("{<x=float32[784], y=int32>*}@CLIENTS")
        >>> rows.member.element
        <x=float32[784],y=int32>
    """
    if not isinstance(text, str):
        raise mistake(f"{text!r} is not a type", 'Write it as text, such as "{float32}@CLIENTS".')
    if len(text) > MAX_LENGTH:
        raise mistake(f"a type may have at most {MAX_LENGTH:,} characters")
    reader = _Reader(text)
    result = reader.type(depth=1)
    if reader.token:
        raise reader.error("Expected the end.")
    return result


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(match[1], match.start(1)) for match in _TOKEN.finditer(text.rstrip())]
        self.at = 0

    @property
    def token(self) -> str:
        """The next token, which is empty at the end."""
        return self.tokens[self.at][0]

    def take(self) -> str:
        self.at += 1
        return self.tokens[self.at - 1][0]

    def skip(self, token: str) -> bool:
        found = self.token == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise self.error(f"Expected `{token}`.")

    def error(self, reason: str) -> CoveyError:
        column = self.tokens[self.at][1]
        start = max(0, column - 60)
        shown = re.sub(r"\s", " ", self.text[start : column + 30])
        pointer = f"{' ' * (column - start)}^ {reason}"
        return mistake("cannot read this type", shown, pointer)

    def type(self, depth: int) -> Type:
        if depth > MAX_DEPTH:
            raise self.error(f"Types nest at most {MAX_DEPTH} deep.")
        result = self.atom(depth)
        while self.token in ("*", "@"):
            if self.skip("*"):
                result = Sequence(result)
            else:
                result = Federated(result, self.placement(), all_equal=True)
        return result

    def atom(self, depth: int) -> Type:
        if self.skip("<"):
            fields: list[tuple[str | None, Type]] = []
            while not self.skip(">"):
                if fields and not self.skip(","):
                    raise self.error("Expected `,` or `>`.")
                fields.append((self.name(), self.type(depth + 1)))
            return Struct(tuple(fields))
        if self.skip("{"):
            member = self.type(depth + 1)
            self.expect("}")
            return Federated(member, self.placement())
        if self.skip("("):
            parameter = None if self.token == "->" else self.type(depth + 1)
            self.expect("->")
            result = self.type(depth + 1)
            self.expect(")")
            return Function(parameter, result)
        if self.skip("placement"):
            return PlacementType()
        if self.token in DTYPES:
            return Tensor(self.take(), self.shape())
        if re.fullmatch(r"[A-Z][a-z0-9]?", self.token):
            return Abstract(self.take())
        near = difflib.get_close_matches(self.token[:20].lower(), sorted(DTYPES))
        raise self.error(f"Did you mean {' or '.join(near)}?" if near else "Expected a type.")

    def name(self) -> str | None:
        named = self.token and self.tokens[self.at + 1][0] == "="
        if not named or not re.fullmatch(f"{PLAIN_NAME}|{_QUOTED}", self.token):
            return None
        name, _ = self.take(), self.take()
        return str(json.loads(name)) if name.startswith('"') else name

    def shape(self) -> tuple[int | None, ...] | None:
        if not self.skip("["):
            return ()
        if self.skip("..."):
            self.expect("]")
            return None
        sizes = [self.size()]
        while self.skip(","):
            sizes.append(self.size())
        self.expect("]")
        return tuple(sizes)

    def size(self) -> int | None:
        if self.skip("?"):
            return None
        if not re.fullmatch(r"[0-9]{1,18}", self.token):
            raise self.error("Expected a size, or `?` for an unknown one.")
        return int(self.take())

    def placement(self) -> Placement:
        self.expect("@")
        if self.token not in Placement.__members__:
            raise self.error("Expected SERVER or CLIENTS.")
        return Placement[self.take()]
