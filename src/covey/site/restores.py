"""Noticing that a site's state is an older copy, from a bookmark that the coordinator keeps."""

import asyncio
import functools
import logging
from typing import Any

import msgspec

from covey.federation.identity import PEM, Identity, signer
from covey.federation.link import Link, retrying
from covey.federation.messages import Bookmark
from covey.site.history import History
from covey.site.notices import Notices
from covey.site.orders import Release
from covey.site.record import Entry

RESTORED = (
    "The site's state lacks entries that it once had, so it is an older copy or was changed. Its "
    "privacy spending has been brought up to date, and its approvals are forgotten. It may have "
    "forgotten which rows were behind some results."
)
_SIGNED = b"covey bookmark\0"

log = logging.getLogger("covey")


class _Content(msgspec.Struct):
    entries: int = 0
    head: str = ""
    ledger: dict[str, list[Release]] = {}
    declined: list[str] = []


class Bookmarks:
    """`known` is the id of the coordinator's bookmark, once this process has seen it."""

    def __init__(self, identity: Identity, link: Link, history: History, notices: Notices) -> None:
        self._identity, self._link, self._history, self._notices = identity, link, history, notices
        self.known, self._turn = "", asyncio.Lock()
        self._last, self._mended = _Content(), _Content()

    @property
    def is_behind(self) -> bool:
        return self._history.record.head()[1] != self._last.head

    async def deposit(self) -> bool:
        """Leave a bookmark in place of the known one. Returns whether the state proved whole."""
        async with self._turn:
            is_whole, history = self._is_whole(self._last), self._history
            while True:
                content = _Content(*history.record.head(), history.ledger(), history.declined())
                keys: dict[str, Any] = {
                    "data": self._signed(content),
                    "params": {"after": self.known},
                }
                found = await retrying(
                    functools.partial(self._link.ask, "PUT", "/bookmark", Bookmark, **keys)
                )
                if found == keys["data"]:
                    self.known, self._last = found.id, content
                    return is_whole
                is_whole &= self.compare(found)

    def compare(self, bookmark: Bookmark) -> bool:
        """Whether the state has all that a bookmark tells of. If not, this mends what it can."""
        self.known, member = bookmark.id, self._identity.member
        signed = bookmark.certificate, bookmark.signature, _SIGNED + bookmark.content
        author = signer(*signed, self._identity.authority)
        if not author or (author.name, author.role) != (member.name, member.role):
            log.error("the coordinator holds a bookmark that this site did not sign")
            return True
        return self._is_whole(msgspec.json.decode(bookmark.content, type=_Content))

    def _is_whole(self, content: _Content) -> bool:
        was_behind = (history := self._history).raise_ledger(content.ledger)
        if history.record.has(content.entries, content.head) and not was_behind:
            return True
        if self._mended != content:  # which a check-in and a deposit may both bring
            self._mended = content
            history.start_over(content.declined)
            history.record.add(Entry("restored", reason=RESTORED), sync=True)
            log.warning("%s", RESTORED)
            self._notices.tell(f"The site {self._identity.member.name} needs attention.", RESTORED)
        return False

    def _signed(self, content: _Content) -> Bookmark:
        data, own = msgspec.json.encode(content), self._identity.member.certificate
        return Bookmark(data, own.public_bytes(PEM), self._identity.sign(_SIGNED + data))
