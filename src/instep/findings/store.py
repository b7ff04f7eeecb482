"""Reports on disk."""

import tempfile
import time
from pathlib import Path

import msgspec

from instep.findings.model import Report

FILE_NAME = "report.json"


def write(report: Report, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


def keep(report: Report) -> Path:
    """Save the report in a new folder under `.instep/`, and return that folder."""
    root = Path(".instep")
    root.mkdir(exist_ok=True)
    (root / ".gitignore").write_text("*\n")
    folder = root / Path(tempfile.mkdtemp(prefix=time.strftime(f"{report.command}-%Y%m%d-%H%M%S-"), dir=root)).name
    write(report, folder / FILE_NAME)
    return folder
