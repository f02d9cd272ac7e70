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
from ..files.names import shown
from ..reading.renaming import RenameError
from . import diff, doctor, inspection, steps, verification
from .conversion import convert
from .conversion.tree import ConversionError
from .listing import folders
from .listing.key_paths import MissingKeyError
from .text import Report, counted, show

FINE, FAILED, UNUSABLE = 0, 1, 2


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], str]:
    """An argument type that only validates. argparse would replace a ValueError's message."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None
        return text

    return check


class _AddPrefix(argparse.Action):
    """Enters `--rename` and `--drop` in one dict from a prefix to its replacement, or to None."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        old, equals, new = text.partition("=") if flag == "--rename" else (text, "=", None)
        if not equals:
            parser.error(f"--rename needs OLD=NEW, and {text!r} has no =")
        if namespace.prefixes.setdefault(old, new) != new:
            parser.error(f"the prefix {old!r} is given twice. Keep one")


def _parser() -> _Parser:
    parser = _Parser(
        prog="fastmove",
        description="Look into or convert checkpoints without running them, or test this machine.",
        epilog="Exit codes: 0 fine, 1 damaged, different or failed, 2 usage or an unreadable path.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fastmove {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "inspect": "list a file's tensors without loading them, or a run's steps",
        "verify": "check the structure and the checksums of files, or of a folder's checkpoints",
        "convert": "rewrite a file as safetensors or torch's zip, without running it",
        "diff": "compare the names, dtypes, shapes and values of two checkpoints",
        "doctor": "show the devices and the copy path, test them, and time them",
    }
    for name, summary in summaries.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    add = commands.choices["inspect"].add_argument
    add("file", metavar="PATH")
    add("--stats", action="store_true", help="read the data for min, max, mean and non_finite")
    add = commands.choices["diff"].add_argument
    add("file", metavar="A")
    add("other", metavar="B")
    commands.choices["verify"].add_argument("files", metavar="PATH", nargs="+")
    add = commands.choices["convert"].add_argument
    add("file", metavar="IN")
    add("output", metavar="OUT", type=_checked(convert.format_for), help="a .safetensors or a .pt")
    add(
        "--dtype", type=_checked(convert.dtype_for), help="for floating-point tensors, such as bf16"
    )
    add("--compact", action="store_true", help="write only the bytes that tensors reach")
    prefix: dict[str, Any] = {"action": _AddPrefix, "dest": "prefixes", "default": {}}
    add("--rename", metavar="OLD=NEW", help="replace this beginning of names; repeatable", **prefix)
    add("--drop", metavar="PREFIX", help="leave out the names that begin so; repeatable", **prefix)
    for name in ("inspect", "convert", "diff"):
        commands.choices[name].add_argument(
            "--select",
            metavar="KEY",
            action="append",
            default=[],
            help="only this key or prefix; for a path, repeat it or use dots",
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
    if arguments.command == "inspect":
        code, report = _examine(arguments.file, functools.partial(_inspect, arguments))
        _emit(report, as_json, steps.lines if "steps" in report else inspection.lines)
    elif arguments.command == "convert":
        work = functools.partial(_convert, arguments)
        code, report = _examine(arguments.file, work, "convert {} to {}", arguments.output)
        _emit(report, as_json, convert.lines)
    elif arguments.command == "diff":
        work = functools.partial(diff.report, other=arguments.other, keys=arguments.select)
        code, report = _examine(arguments.file, work, "compare {} with {}", arguments.other)
        _emit(report, as_json, diff.lines)
    else:
        code, report = FINE, doctor.report()
        _emit(report, as_json, doctor.lines)
    return code or (FINE if report["ok"] else FAILED)


def _inspect(arguments: argparse.Namespace, path: str) -> Report:
    if not (run := steps.report(path)):
        return inspection.report(path, arguments.select, arguments.stats)
    if arguments.select or arguments.stats:
        example = run["steps"][-1]["path"]
        raise OSError(f"it is a run. For --select and --stats name a step, such as {example}")
    return run


def _convert(arguments: argparse.Namespace, path: str) -> Report:
    dtype = convert.dtype_for(arguments.dtype) if arguments.dtype else None
    return convert.convert(
        path, arguments.output, arguments.select, arguments.prefixes, dtype, arguments.compact
    )


def _verify(paths: list[str], as_json: bool) -> int:
    worst, reports, skipped = FINE, [], list[str]()
    for code, report in (each for path in paths for each in _verify_path(path, skipped)):
        worst = max(worst, code)
        reports.append(report)
        if not as_json:
            show([verification.line(report)], sys.stdout)
    if as_json:
        print(json.dumps({"ok": worst == FINE, "files": reports, "skipped": skipped}))
    elif skipped:
        show([f"passed over {counted(len(skipped), 'other file')}"], sys.stdout)
    return worst


def _verify_path(path: str, skipped: list[str]) -> Iterator[tuple[int, Report]]:
    """An exit code and a report for a file, or for each checkpoint in a folder. The folder's other
    files are added to `skipped`."""
    if (below := folders.files_below(path)) is None:
        yield _examine(path, verification.report)
        return
    files, is_empty = list(below), True
    checkpoints = {shown(file) for file, is_checkpoint in files if is_checkpoint}

    def adds_nothing(index: str) -> bool:
        _, found = _examine(index, lambda _: {"ok": verification.is_covered(index, checkpoints)})
        return bool(found["ok"])

    for file, is_checkpoint in files:
        if is_checkpoint or (folders.is_index(file) and not adds_nothing(file)):
            is_empty = False
            yield _examine(file, verification.report)
        else:
            skipped.append(shown(file))
    for shard in folders.missing_shards(checkpoints):
        error = f"the shard {shard} is missing. Download or copy it."
        yield UNUSABLE, {"ok": False, "path": shard, "error": error}
    if is_empty:
        path = shown(path)
        error = f"{path} has no checkpoint in it. To check a file whatever it is called, name it."
        yield UNUSABLE, {"ok": False, "path": path, "error": error}


def _examine(
    path: str, examine: Callable[[str], Report], action: str = "read {}", other: str = ""
) -> tuple[int, Report]:
    """Calls `examine` on a path, and gives the exit code with its report or with its error.
    `action` words the error, and has a place for the path and for the `other` one, if any."""
    given, path, other = path, shown(path), shown(other)
    action = action.format(path, other)
    try:
        return FINE, {"ok": True, "path": path, **examine(given)}
    except pickle.UnpicklingError as error:
        is_named = path in str(error) or (other and other in str(error))
        where = f"cannot {action}" if other else path
        code, message = FAILED, str(error) if is_named else f"{where}: {error}"
    except ConversionError as error:
        code, message = FAILED, f"cannot {action}: {error}"
    except (MissingKeyError, RenameError) as error:
        code, message = UNUSABLE, f"cannot {action}: {error}" if other else f"{path}: {error}"
    except OSError as error:
        where = f" ({error.filename})" if other and error.filename else ""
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
