"""`fastmove verify`."""

from __future__ import annotations

from ..listing.survey import surveying
from .text import Report, counted


def report(path: str) -> Report:
    with surveying(path) as survey:
        tally = survey.verify()
    checksums = "none" if not tally.checked else "some" if tally.unchecked else "all"
    return {"format": survey.format, "checksums": checksums, "checked": tally.checked}


def structure(path: str) -> Report:
    with surveying(path) as survey:
        return {"format": survey.format}


def line(report: Report) -> str:
    if not report["ok"]:
        return f"FAILED  {report['error']}"
    matched = f"{counted(report['checked'], 'checksum')} checked"
    verdict = {
        "all": matched,
        "some": f"{matched}, but some of its data has none or lies outside the file",
        "none": "structure only: it has no checksums, so damage to its data would not show",
    }[report["checksums"]]
    return f"ok      {report['path']}: {report['format']}, {verdict}"
