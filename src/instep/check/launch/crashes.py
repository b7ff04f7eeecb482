"""A crashed script's own words, without instep's frames."""

import re
import signal
from pathlib import Path

import instep
from instep.instrument import user_code

_OWN = re.escape(str(Path(instep.__file__).parent))
_OWN_FRAME = re.compile(
    rf'^(?P<margin>[^\n]*?)  File "{_OWN}/(?!training/|demo/)[^\n]*\n((?P=margin)    [^\n]*\n)*', re.M
)
_HEADER = "Traceback (most recent call last):"
_CHAIN = re.compile(
    r"(The above exception was the direct cause|During handling of the above"
    r"|[\w.]+: Caught \w+ in DataLoader worker process \d+\.\s+Original|-- Process \d+ term)[^\n]*\s*$"
)
_ERROR = re.compile(r"^(\[rank\d+\]: )?([\w.]+(Error|Exception|Interrupt|Exit|Iteration)\b.*)$", re.M)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_MOST_LINES = 120
_TAIL_LINES = 12


def traceback_in(output: str) -> str:
    """The last traceback with those that it is chained to, or else the last lines."""
    if _HEADER not in output:
        return "\n".join(output.strip().splitlines()[-_TAIL_LINES:])
    start = output.rindex(_HEADER)
    while _CHAIN.search(output[max(start - 200, 0) : start]) and _HEADER in output[:start]:
        start = output.rindex(_HEADER, 0, start)
    return "\n".join(_OWN_FRAME.sub("", output[start:]).strip().splitlines()[-_MOST_LINES:])


def place_in(output: str) -> str:
    """Words that name the last of the user's lines in the traceback, to follow a summary."""
    frames = _FRAME.findall(traceback_in(output))
    return "".join([f" at {Path(file).name}:{line}" for file, line in frames if user_code.is_user_file(file)][-1:])


def summary(output: str, status: int) -> str:
    """The end of a sentence that begins with 'the script'."""
    if status < 0:
        hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-status).name}{hint}"
    errors = _ERROR.findall(traceback_in(output)) if _HEADER in output else []
    return f"crashed with {errors[-1][1][:160]}" if errors else f"exited with status {status}"
