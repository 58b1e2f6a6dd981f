"""HTML reports of runs: one file each, with nothing to fetch."""

from covey.report.pages import HEADERS, page_of, render, write_report
from covey.report.runs import RunReport

__all__ = ["HEADERS", "RunReport", "page_of", "render", "write_report"]
