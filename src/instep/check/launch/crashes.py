"""How a launch crashed, and whether instep caused that: from its record of the exception, or the end of its output.

The cause only chooses words. Whatever it is, the questions that needed the launch are not checked.
"""

import linecache
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import instep
from instep.check import events
from instep.check.launch import gpus
from instep.instrument import user_code
from instep.report.places import Place

_OWN = re.escape(str(Path(instep.__file__).parent))
_OWN_FRAME = re.compile(
    rf'^(?P<margin>[^\n]*?)  File "{_OWN}/(?!library/|exact/|demo/)[^\n]*\n((?P=margin)    [^\n]*\n)*', re.M
)
# The last frame of a traceback, if it is in code that replaces some of torch's and does not merely pass a call on.
_ENDS_IN_A_SUBSTITUTE = re.compile(
    rf'File "{_OWN}/(check/(fake_cuda|scale_down|scaling)/|instrument/(fake_device|float64|dropout))[^\n]*\n'
    r"(?![^\n]*[(, ]\*\*?\w)(?!(.|\n)*File \")"
)
_NEEDS_A_GPU = re.compile(
    r"Torch not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available|0 active drivers|libcuda\w*\.so"
    r"|CUDA_HOME|arguments from the 'CPU' backend|not implemented for '(Half|BFloat16|Float8)|replay a CUDA graph"
    r"|must be (on CUDA|a CUDA tensor)|\.is_cuda\b|flash_attn_\w*cuda"
    r"|Flash ?Attention.* (toggled on|not available on CPU)"
)
_NEEDS_NCCL = re.compile(r"with Gloo|(ProcessGroupGloo|[Bb]ackend gloo).*(not support|unsupported|invalid)")
_HEADER = "Traceback (most recent call last):"
_CHAIN = re.compile(
    r"(The above exception was the direct cause|During handling of the above"
    r"|[\w.]+: Caught \w+ in DataLoader worker process \d+\.\s+Original|-- Process \d+ term)[^\n]*\s*$"
)
_ERROR = re.compile(r"^(\[rank\d+\]: )?([\w.]+(Error|Exception|Interrupt|Exit|Iteration)\b.*)$", re.M)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # some of torch's errors have bold words
_MOST_BYTES = 2**20
_MOST_LINES = 120
_TAIL_LINES = 12
_MOST_CHARACTERS = 160  # of an error in a summary


@dataclass(frozen=True)
class Crash:
    exception: events.Crashed | None  # there is none after `sys.exit` or a signal
    output: str
    status: int
    is_altered: bool = False  # these are as in `Launch`
    is_simulated: bool = False
    was_refused: bool = False

    @property
    def cause(self) -> str | None:
        """What of instep's is behind it, if anything seems to be."""
        error = self.exception.error if self.exception else self.traceback
        if self.was_refused:
            return "its sandbox refuses the network and some writes"
        if self.is_simulated and _NEEDS_A_GPU.search(error):
            return "it simulates CUDA on the CPU (turn custom kernels off, or check on GPUs)"
        if _NEEDS_NCCL.search(error) and self.is_simulated:
            return "it uses gloo instead of NCCL"
        if gpus.TROUBLE.search(error):
            return "it runs on this machine's GPUs (--device cpu simulates them)"
        if _ENDS_IN_A_SUBSTITUTE.search(self._whole or ""):
            return "its own code failed (please report this)"
        return "it altered the script for this run, and the first run did not crash" if self.is_altered else None

    def sentence(self, subject: str = "the script") -> str:
        if cause := self.cause:
            return f"instep is the likely cause, as {cause}: the run {self.summary}"
        return f"{subject} {self.summary}"

    @property
    def shown(self) -> str:
        """The traceback for the report: all of it, if it may be instep's."""
        return self._whole.strip() if self._whole and self.cause else self.traceback

    @property
    def _whole(self) -> str | None:
        return self.exception.traceback if self.exception else _last_traceback(self.output)

    @property
    def traceback(self) -> str:
        """Without instep's frames."""
        if (text := self._whole) is None:
            return "\n".join(self.output.strip().splitlines()[-_TAIL_LINES:])
        return "\n".join(_OWN_FRAME.sub("", _COLOUR.sub("", text)).strip().splitlines()[-_MOST_LINES:])

    @property
    def frames(self) -> list[tuple[str, str]]:
        """The file and line of each, which are the same when a crash recurs."""
        return _FRAME.findall(self.traceback)

    @property
    def place(self) -> str:
        """Words that name the last of the user's lines in the traceback, to follow a summary."""
        return f" at {Path(last.file).name}:{last.line}" if (last := self.user_place) else ""

    @property
    def user_place(self) -> Place | None:
        frames = [(file, int(line)) for file, line in self.frames if user_code.is_user_file(file)]
        return Place(*frames[-1], source=linecache.getline(*frames[-1]).rstrip()) if frames else None

    @property
    def summary(self) -> str:
        """The end of a sentence that begins with what ran."""
        if self.status < 0:
            hint = ", as when memory runs out" if self.status == -signal.SIGKILL else ""
            return f"was ended by {signal.Signals(-self.status).name}{hint}"
        errors = self.exception.error.splitlines()[:1] if self.exception else []
        # A DataLoader and `mp.spawn` put their child's traceback into the message of their own exception.
        if printed := _last_traceback(self.exception.error if self.exception else self.output):
            errors += [error for _, error, _ in _ERROR.findall(printed)]
        if not errors:
            return f"exited with status {self.status}"
        error = _COLOUR.sub("", errors[-1])
        return f"crashed with {error[:_MOST_CHARACTERS].rstrip()}{'...' * (len(error) > _MOST_CHARACTERS)}"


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
