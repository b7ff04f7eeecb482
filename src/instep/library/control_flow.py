"""Where the script stands in its own loops, read from the bytecode of the running functions.

A resumed script runs again from its first line, so what it repeats of an interrupted run depends on what lies in
which loop.
"""

import dis
import sys
from bisect import bisect_right
from functools import lru_cache
from inspect import CO_GENERATOR
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

from instep.library.generators import local_variables, parts_of, within_reach

Stack = tuple[tuple[CodeType, int], ...]  # each running function and its instruction's offset, the outermost first


class LoopStatement(NamedTuple):
    """A `for` or `while` statement of a running function."""

    callers: Stack
    code: CodeType
    offsets: range

    def holds(self, stack: Stack) -> bool:
        depth = len(self.callers)
        if len(stack) <= depth or stack[:depth] != self.callers:
            return False
        return stack[depth][0] is self.code and stack[depth][1] in self.offsets

    def is_for(self) -> bool:
        return is_for(self.code, self.offsets.start)

    def unchanged(self, in_lists: bool) -> set[int]:
        """While it runs: the ids of what the script holds in variables and attributes that it does not assign."""
        assigned, running = self._assigned(), frames()[len(self.callers) :]
        return set(within_reach(running, 1, lambda name: name not in assigned and (in_lists or type(name) is str)))

    def _assigned(self) -> set[str]:
        stores = [each for each in _instructions(self.code) if each.offset in self.offsets and "STORE_" in each.opname]
        # From Python 3.13 on, one instruction may store two variables, or store one and load another.
        names = [each.argval if type(each.argval) is tuple else (each.argval,) for each in stores]
        return {name for each, pair in zip(stores, names, strict=True) for name in pair[: each.opname.count("STORE_")]}


def frames() -> list[FrameType]:
    """The running functions outside instep, the outermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("instep."):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def held() -> dict[int, object]:
    """By id, what the running functions hold."""
    running = frames()
    return within_reach(running, len(running), lambda name: True)


def held_at() -> dict[tuple[int, object], object]:
    """The same, by the id of the frame, table or object that holds each, and its name there."""
    found: dict[tuple[int, object], object] = {}
    for frame in frames():
        found |= {(id(frame.f_globals), name): each for name, each in frame.f_globals.items()}
        found |= {(id(frame), name): each for name, each in local_variables(frame).items()}
    return found | {(key, name): each for key, owner in held().items() for name, each in parts_of(owner)}


def stack() -> Stack:
    return tuple((frame.f_code, frame.f_lasti) for frame in frames())


def loops_around(stack: Stack) -> list[LoopStatement]:
    """Those in whose body this lies, the innermost first."""
    return [
        LoopStatement(stack[:depth], code, offsets)
        for depth, (code, offset) in reversed(list(enumerate(stack)))
        for offsets in _loops(code)
        if offset in offsets and not (_instruction(code, offset).offset == offsets.start and is_for(code, offset))
    ]


def is_in_loop(code: CodeType, offset: int) -> bool:
    return any(offset in offsets for offsets in _loops(code))


def consumer(stack: Stack) -> LoopStatement | None:
    """The loop that is taking an item from a generator: a `for` statement over it, or the one around a `next()`."""
    while stack and stack[-1][0].co_flags & CO_GENERATOR:
        stack = stack[:-1]
    if not stack:
        return None
    code, offset = stack[-1]
    own = [LoopStatement(stack[:-1], code, offsets) for offsets in _loops(code) if offset in offsets]
    return next(iter(own or loops_around(stack)), None)


def is_in_for_statement(stack: Stack) -> bool:
    """Whether the innermost function that is no generator is advancing a `for` statement, or ending one."""
    callers = [(code, offset) for code, offset in stack if not code.co_flags & CO_GENERATOR]
    return bool(callers) and is_for(*callers[-1])


def is_pulled(stack: Stack) -> bool:
    """Whether this is a generator's code, running because of a `next()`."""
    return bool(stack and stack[-1][0].co_flags & CO_GENERATOR) and not is_in_for_statement(stack)


def is_for(code: CodeType, offset: int) -> bool:
    name = _instruction(code, offset).opname
    # From Python 3.13 on, the iterator may be dropped by the instruction after END_FOR.
    after_end = name in ("POP_TOP", "POP_ITER") and _instruction(code, offset - 1).opname == "END_FOR"
    return name in ("FOR_ITER", "END_FOR") or after_end


def _instruction(code: CodeType, offset: int) -> dis.Instruction:
    instructions = _instructions(code)
    return instructions[bisect_right(instructions, offset, key=lambda each: each.offset) - 1]


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """From each backward jump's target to the last jump there, the shortest first."""
    instructions = _instructions(code)
    if sys.version_info >= (3, 12):  # exception handlers lie at the end, and jump back without being loops
        instructions = list(takewhile(lambda each: each.opname != "PUSH_EXC_INFO", instructions))
    ends = {each.argval: each.offset for each in instructions if "JUMP_BACKWARD" in each.opname}
    starts = {target: next(each.offset for each in instructions if each.offset >= target) for target in ends}
    return sorted((range(starts[target], end + 1) for target, end in ends.items()), key=len)
