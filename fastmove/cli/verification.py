"""`fastmove verify`."""

from __future__ import annotations

from collections.abc import Container

from .listing.survey import surveying
from .text import Report, counted


def report(path: str) -> Report:
    with surveying(path) as survey:
        tally = survey.listing.verify()
    checksums = "none" if not tally.checked else "some" if tally.unchecked else "all"
    return {
        "format": survey.format,
        "checksums": checksums,
        "checked": tally.checked,
        "warnings": survey.warnings(),
    }


def is_covered(index: str, files: Container[str]) -> bool:
    """Whether verifying these files by themselves leaves nothing to say about an index."""
    with surveying(index) as survey:
        return not survey.warnings() and all(shard.name in files for shard in survey.shards())


def line(report: Report) -> str:
    if not report["ok"]:
        return f"FAILED  {report['error']}"
    matched = f"{counted(report['checked'], 'checksum')} checked"
    verdict = {
        "all": matched,
        "some": f"{matched}, but some of its data has none or lies outside the file",
        "none": "structure only: it has no checksums, so damage to its data would not show",
    }[report["checksums"]]
    word, doubts = "WARNING" if report["warnings"] else "ok", report["warnings"]
    return "; ".join([f"{word:8}{report['path']}: {report['format']}, {verdict}", *doubts])
