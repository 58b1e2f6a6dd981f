"""Counting rows."""

from collections.abc import Iterator

from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.pool import Pool
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps


class Count(Method, frozen=True, tag="count"):
    about = "the number of rows that a filter chooses"

    def in_words(self, selection: Selection) -> Iterator[str]:
        yield "the number of these rows"

    def prepare(self, pool: Pool) -> Steps[Answer]:
        yield from pool.check([rows := pool.set_of(pool.rows)])
        count = pool.require(rows)
        yield from pool.settle()
        return Found({"statistics": {"clients": len(pool.sites), "rows": count}})
