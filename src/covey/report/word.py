"""Reports as Word files, with tables that are ruled as journals have them."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from covey.federation.records import printable
from covey.report.sections import Section
from covey.report.statistics import Table

_LONGEST = 10_000  # characters of a paragraph


def in_word(
    title: str,
    purpose: str,
    sections: Sequence[Section],
    methods: str,
    opening: Mapping[str, str] | None = None,
) -> bytes:
    """`opening` has the first paragraphs, by their headings."""
    import docx
    from docx.shared import Inches

    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    for side in ("left_margin", "right_margin"):
        setattr(document.sections[0], side, Inches(1))

    def write(text: str, style: str | None = None) -> None:
        for line in text.splitlines():  # Word's XML takes no control character
            document.add_paragraph(printable(line, _LONGEST), style)

    write(title, "Title")
    write(purpose)
    for heading, text in (opening or {}).items():
        write(heading, "Heading 1")
        write(text)
    for section in sections:
        write(section.title, "Heading 1")
        write(section.opening)
        refusal = _quoted(section.refusal)
        write(f"There is no result: {refusal}" if refusal else section.caption)
        for table in section.tables:
            write(table.title, "Caption")
            document.paragraphs[-1].paragraph_format.keep_with_next = True
            _fill(document.add_table(0, len(table.heading)), table)
            write(table.footnote or " ")
        for image in section.images.values():
            document.add_picture(io.BytesIO(image), Inches(6))
        for note in section.notes:
            write(_quoted(note), "List Bullet")
    if methods:
        write("Methods", "Heading 1")
        write(methods)
    document.save(file := io.BytesIO())
    return file.getvalue()


def _quoted(message: str) -> str:
    return re.sub(
        "`([^`]+)`", "\N{LEFT DOUBLE QUOTATION MARK}\\1\N{RIGHT DOUBLE QUOTATION MARK}", message
    )


def _fill(grid: Any, table: Table) -> None:
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn
    from docx.shared import Inches, Pt

    lines = [table.heading, *table.texts]
    # A heading may wrap between its words, and a cell should not.
    widths = [
        2 + min(max(map(len, [*head.split(), *rest, ""])), 36)
        for head, *rest in zip(*lines, strict=True)
    ]
    for column, width in zip(grid.columns, widths, strict=True):
        column.width = Inches(6.5 * width / sum(widths))
    for number, line in enumerate(lines):
        row = grid.add_row()
        rules = {"top": number == 0, "bottom": number in (0, len(lines) - 1)}
        for place, (cell, text) in enumerate(zip(row.cells, line, strict=True)):
            paragraph = cell.paragraphs[0]
            run = paragraph.add_run(printable(text, _LONGEST))
            run.bold, run.font.size = number == 0, Pt(9 if sum(widths) < 110 else 8)
            paragraph.paragraph_format.space_after = Pt(2)
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if place >= table.labels else None
            cell._tc.get_or_add_tcPr().append(borders := OxmlElement("w:tcBorders"))
            for side in filter(rules.get, rules):
                borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    grid.rows[0]._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))  # so it heads each page
