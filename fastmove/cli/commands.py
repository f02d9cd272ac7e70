"""Arguments, output and exit codes."""

from __future__ import annotations

import argparse
import functools
import json
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..conversion import ConversionError, dtype_for, format_for
from ..files.names import shown
from ..listing import folders
from ..listing.key_paths import MissingKeyError
from ..listing.survey import files_below
from . import converting, doctor, inspection, verification
from .text import Report, counted, show

FINE, FAILED, UNUSABLE = 0, 1, 2


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], str]:
    """For argparse, which would replace the message of a ValueError."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None
        return text

    return check


def _parser() -> _Parser:
    parser = _Parser(
        prog="fastmove",
        description="Look into or convert checkpoints without running them, or test this machine.",
        epilog="Exit codes: 0 fine, 1 damaged or a failed check, 2 usage or an unreadable path.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fastmove {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "inspect": "list a file's tensors without loading them",
        "verify": "check the structure and the checksums of files, or of a folder's checkpoints",
        "convert": "rewrite a file as safetensors or torch's zip, without running it",
        "doctor": "show the devices and the copy path, test them, and time them",
    }
    for name, summary in summaries.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    commands.choices["inspect"].add_argument("file", metavar="FILE")
    commands.choices["verify"].add_argument("files", metavar="PATH", nargs="+")
    add = commands.choices["convert"].add_argument
    add("file", metavar="IN")
    add("output", metavar="OUT", type=_checked(format_for), help="a .safetensors or a .pt")
    add("--dtype", type=_checked(dtype_for), help="for floating-point tensors, such as bf16")
    add("--compact", action="store_true", help="write only the bytes that tensors reach")
    for name in ("inspect", "convert"):
        commands.choices[name].add_argument(
            "--select",
            metavar="KEY",
            action="append",
            default=[],
            help="only this part; for a path, repeat it or use dots",
        )
    for each in (parser, *commands.choices.values()):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    if sys.stdout is None:  # started with it closed
        return UNUSABLE
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:  # only the output's own errors get this far
        with open(os.devnull, "wb") as nowhere:  # or the flush at exit would fail too
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + 13  # SIGPIPE, which Windows does not name
        show([f"fastmove: cannot write the output: {error.strerror}"], sys.stderr)
        return UNUSABLE
    return code


def _run(argv: list[str]) -> int:
    # Not left to the parser, which gives no result when the rest of the line is wrong.
    as_json = "--json" in argv[: argv.index("--") if "--" in argv else None]
    try:
        arguments = _parser().parse_args(argv)
    except _UsageError as error:
        _emit({"ok": False, "error": shown(str(error))}, as_json, inspection.lines)
        return UNUSABLE
    except SystemExit:  # after --help or --version
        return FINE
    if arguments.command == "verify":
        return _verify(arguments.files, as_json)
    if arguments.command == "convert":
        work = functools.partial(converting.report, arguments=arguments)
        code, report = _examine(arguments.file, work, arguments.output)
        _emit(report, as_json, converting.lines)
        return code
    if arguments.command == "inspect":
        code, report = _examine(arguments.file, lambda p: inspection.report(p, arguments.select))
        _emit(report, as_json, inspection.lines)
        return code
    report = doctor.report()
    _emit(report, as_json, doctor.lines)
    return FINE if report["ok"] else FAILED


def _verify(paths: list[str], as_json: bool) -> int:
    worst, reports, skipped = FINE, [], list[str]()
    for code, report in (each for path in paths for each in _verified(path, skipped)):
        worst = max(worst, code)
        reports.append(report)
        if not as_json:
            show([verification.line(report)], sys.stdout)
    if as_json:
        print(json.dumps({"ok": worst == FINE, "files": reports, "skipped": skipped}))
    elif skipped:
        show([f"passed over {counted(len(skipped), 'other file')}"], sys.stdout)
    return worst


def _verified(path: str, skipped: list[str]) -> Iterator[tuple[int, Report]]:
    if (files := files_below(path)) is None:
        yield _examine(path, verification.report)
        return
    is_empty = True
    for file, is_checkpoint in files:
        if is_checkpoint:
            is_empty = False
            yield _examine(file, verification.report)
        elif folders.is_index(file) and (result := _examine(file, verification.structure))[0]:
            is_empty = False
            yield result  # its shards are verified on their own, but one may be missing
        else:
            skipped.append(shown(file))
    if is_empty:
        path = shown(path)
        error = f"{path} has no checkpoint in it. To check a file whatever it is called, name it."
        yield UNUSABLE, {"ok": False, "path": path, "error": error}


def _examine(path: str, examine: Callable[[str], Report], output: str = "") -> tuple[int, Report]:
    given, path = path, shown(path)
    action = f"convert {path} to {shown(output)}" if output else f"read {path}"
    try:
        return FINE, {"ok": True, "path": path, **examine(given)}
    except pickle.UnpicklingError as error:
        code, message = FAILED, str(error) if path in str(error) else f"{path}: {error}"
    except ConversionError as error:
        code, message = FAILED, f"cannot {action}: {error}"
    except MissingKeyError as error:
        code, message = UNUSABLE, f"{path}: {error}"
    except OSError as error:
        where = f" ({error.filename})" if output and error.filename else ""
        code, message = UNUSABLE, f"cannot {action}: {error.strerror or error}{where}."
    except ImportError as error:
        code, message = UNUSABLE, str(error)
    except MemoryError:
        code, message = UNUSABLE, f"cannot {action}: its structure does not fit in memory."
    return code, {"ok": False, "path": path, "error": message}


def _emit(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(report))
    elif "error" in report:
        show([f"fastmove: {report['error']}"], sys.stderr)
    else:
        show(lines(report), sys.stdout)
