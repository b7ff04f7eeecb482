"""Reports on disk."""

import json
import tempfile
import time
from pathlib import Path

import msgspec

from instep.report.model import FORMAT, Report

ROOT = Path(".instep")
FILE_NAME = "report.json"
_LARGEST = 256 << 20


class ReportError(Exception):
    """A path holds no report, a damaged one, or one of a newer format."""


def write(report: Report, path: Path) -> None:
    try:
        encoded = msgspec.json.encode(report)
    except UnicodeEncodeError:  # Python spells a path's stray bytes as lone surrogates, which JSON readers refuse
        encoded = json.dumps(msgspec.to_builtins(report), ensure_ascii=False).encode(errors="replace")
    path.write_bytes(msgspec.json.format(encoded) + b"\n")


def keep(report: Report) -> Path:
    """Save the report in a new folder under `.instep/`, and return that folder."""
    ROOT.mkdir(exist_ok=True)
    (ROOT / ".gitignore").write_text("*\n")
    folder = ROOT / Path(tempfile.mkdtemp(prefix=time.strftime(f"{report.command}-%Y%m%d-%H%M%S-"), dir=ROOT)).name
    write(report, folder / FILE_NAME)
    return folder


def load(path: Path) -> Report:
    """From a report's file, a folder that holds one, or `.instep` itself, where the newest counts."""
    try:
        if not path.is_dir():
            return _read(path)
        if path.resolve().name == ROOT.name:
            files = sorted(path.glob(f"*/{FILE_NAME}"), key=lambda file: file.stat().st_mtime_ns)[-1:]
        else:
            files = sorted(path.glob("report*.json")) or sorted(path.glob("*/report-*.json"))
        if not files:
            raise ReportError(f"{path} holds no saved report")
        # Each host of a recorded job saves what it saw, and the one that saw the most speaks for all.
        return max(map(_read, files), key=lambda report: (len(report.errors), len(report.warnings), not report.ok))
    except OSError as error:
        raise ReportError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _read(path: Path) -> Report:
    with path.open("rb") as file:
        content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        raise ReportError(f"{path} is larger than {_LARGEST >> 20} MB, so it is not a report")
    try:
        fields = msgspec.json.decode(content.decode(json.detect_encoding(content)))
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ReportError(f"{path} has report format {version}, and this instep reads {FORMAT}: upgrade it")
        if version not in (1, FORMAT) or not {"findings", "passed", "not_checked"} <= fields.keys():
            raise ReportError(f"{path} is not an instep report")
        report = msgspec.convert(fields, Report)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ReportError(f"{path} is damaged, or is not an instep report: {error}") from None
    return _from_format_1(report) if version == 1 else report


def _from_format_1(report: Report) -> Report:
    """It kept a crashed script's traceback as its first remark."""
    report.format = FORMAT
    if report.command == "check" and report.remarks and "\n" in report.remarks[0]:
        report.traceback = report.remarks.pop(0)
    return report
