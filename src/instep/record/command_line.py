"""What a record keeps of a command line. Records are sent around, and any argument may be a secret.

No hash of a hidden argument is kept either, since a short one could be guessed from it.
"""

import re
from collections.abc import Iterator, Sequence

HIDDEN = "HIDDEN"

_FLAG = re.compile(r"--([A-Za-z][\w.-]*)?|-[A-Za-z]{1,2}", re.ASCII)  # more after one dash may be a value: -pSECRET
_SETTING = re.compile(r"[+~]{0,2}[A-Za-z_][\w.]*", re.ASCII)  # Hydra's `optimizer.lr=0.1`, or a variable for `env`
_NUMBER = r"[+-]?(\d{1,20}(\.\d{0,20})?|\.\d{1,20})(e[+-]?\d{1,3})?"  # 20 digits hold a 64-bit seed
_PLAIN = re.compile(rf"{_NUMBER}([,:]{_NUMBER})*|true|false", re.ASCII | re.IGNORECASE)
_SCRIPT = re.compile(r"[\w./-]+\.(py|sh)")
_MODULE = re.compile(r"\w+(\.\w+)*")
_NAMES_A_SECRET = re.compile(r"(token|secret|password|passwd|key|credentials?|auth|pin)$", re.IGNORECASE)


def without_text(words: Sequence[str]) -> tuple[str, ...]:
    """Of what followed `instep run`: the program, the script or module, flags' names, numbers and booleans."""
    return tuple(_kept(words))


def has_hidden(words: Sequence[str]) -> bool:
    return any(word.rpartition("=")[2] == HIDDEN for word in words)


def _kept(words: Sequence[str]) -> Iterator[str]:
    in_script = False  # from the script's name on, each word is an argument
    for before, word in zip(["", *words], words, strict=False):
        follows_flag = before.startswith("-") and before != "--" and "=" not in before
        name, equals, value = word.partition("=")
        if not in_script and (_SCRIPT.fullmatch(word) or (before in ("-m", "--module") and _MODULE.fullmatch(word))):
            in_script = True
            yield word
        elif _FLAG.fullmatch(word) or (not in_script and (word == "launch" or (before == "--" and not equals))):
            yield word
        elif value.strip("=") and (_FLAG.fullmatch(name) or (_SETTING.fullmatch(name) and not follows_flag)):
            yield f"{name}={_value(name, value)}"
        else:
            yield _value(before if follows_flag else "", word)


def _value(flag: str, text: str) -> str:
    """A flag's name can only hide more: a password may be all digits."""
    return text if _PLAIN.fullmatch(text) and not _NAMES_A_SECRET.search(flag) else HIDDEN
