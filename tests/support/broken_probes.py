"""Finds the probes of `check`, and makes a script break one of them."""

import re
from pathlib import Path

import instep

_BREAK = """
import importlib, operator
def broken(*args, **kwargs):
    raise RuntimeError("a broken probe")
probe = operator.attrgetter({name!r})(importlib.import_module({module!r})).__wrapped__
probe.__code__ = broken.__code__.replace(co_freevars=probe.__code__.co_freevars)
"""


def breaking(module, name):
    """The lines to put before a script."""
    return _BREAK.format(module=module, name=name)


def probes(folder="check"):
    """The module and name of each function that observes the script and whose failure the script does not see."""
    root = Path(instep.__file__).parents[1]
    for path in sorted(root.glob(f"instep/{folder}/**/*.py")):
        text, module = path.read_text(), ".".join(path.relative_to(root).with_suffix("").parts)
        for found in re.finditer(r"^( *)@(journal\.)?shielded\n *def (\w+)", text, re.MULTILINE):
            owner = re.findall(r"^class (\w+)", text[: found.start()], re.MULTILINE)[-1:] if found[1] else []
            yield module, ".".join([*owner, found[3]])
