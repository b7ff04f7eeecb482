"""How a script crashed: from instep's record of the exception, or else from the end of its output."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

import instep
from instep.check import events
from instep.instrument import user_code

_OWN = re.escape(str(Path(instep.__file__).parent))
_OWN_FRAME = re.compile(
    rf'^(?P<margin>[^\n]*?)  File "{_OWN}/(?!library/|exact/|demo/)[^\n]*\n((?P=margin)    [^\n]*\n)*', re.M
)
_HEADER = "Traceback (most recent call last):"
_CHAIN = re.compile(
    r"(The above exception was the direct cause|During handling of the above"
    r"|[\w.]+: Caught \w+ in DataLoader worker process \d+\.\s+Original|-- Process \d+ term)[^\n]*\s*$"
)
_ERROR = re.compile(r"^(\[rank\d+\]: )?([\w.]+(Error|Exception|Interrupt|Exit|Iteration)\b.*)$", re.M)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_MOST_BYTES = 2**20
_MOST_LINES = 120
_TAIL_LINES = 12
_MOST_CHARACTERS = 160  # of an error in a summary


@dataclass(frozen=True)
class Crash:
    exception: events.Crashed | None  # there is none after `sys.exit` or a signal
    output: str
    status: int

    @property
    def traceback(self) -> str:
        """Without instep's frames."""
        text = self.exception.traceback if self.exception else _last_traceback(self.output)
        if text is None:
            return "\n".join(self.output.strip().splitlines()[-_TAIL_LINES:])
        return "\n".join(_OWN_FRAME.sub("", text).strip().splitlines()[-_MOST_LINES:])

    @property
    def frames(self) -> list[tuple[str, str]]:
        """The file and line of each, which are the same when a crash recurs."""
        return _FRAME.findall(self.traceback)

    @property
    def place(self) -> str:
        """Words that name the last of the user's lines in the traceback, to follow a summary."""
        frames = self.frames
        return "".join([f" at {Path(file).name}:{line}" for file, line in frames if user_code.is_user_file(file)][-1:])

    @property
    def summary(self) -> str:
        """The end of a sentence that begins with 'the script'."""
        if self.status < 0:
            hint = ", as when memory runs out" if self.status == -signal.SIGKILL else ""
            return f"was ended by {signal.Signals(-self.status).name}{hint}"
        errors = self.exception.error.splitlines()[:1] if self.exception else []
        # A DataLoader and `mp.spawn` put their child's traceback into the message of their own exception.
        if printed := _last_traceback(self.exception.error if self.exception else self.output):
            errors += [error for _, error, _ in _ERROR.findall(printed)]
        return f"crashed with {errors[-1][:_MOST_CHARACTERS]}" if errors else f"exited with status {self.status}"


def end_of(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(file.seek(0, 2) - _MOST_BYTES, 0))
        return file.read().decode(errors="replace")


def _last_traceback(text: str) -> str | None:
    """With those that it is chained to."""
    if _HEADER not in text:
        return None
    start = text.rindex(_HEADER)
    while _CHAIN.search(text[max(start - 200, 0) : start]) and _HEADER in text[:start]:
        start = text.rindex(_HEADER, 0, start)
    return text[start:]
