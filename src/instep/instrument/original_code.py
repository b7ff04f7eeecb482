"""Gives whatever reads a function's code the code that the user wrote.

Picklers, compilers and cache keys all begin with `function.__code__`. Python raises an audit event before it answers,
and the hook here puts the original code into the function at that moment. `restore` brings the rewritten code back.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

# These look only at a function's parameters, flags, file and first line, which are not rewritten. Frameworks ask right
# before they call it, and the whole call would then run without markers.
_HEADER_READERS = {"_signature_from_function", "_signature_is_functionlike", "_has_code_flag", "getfile", "findsource"}
_DYNAMO = os.path.join("", "torch", "_dynamo", "")


class OriginalCode:
    def __init__(self) -> None:
        self.has_swapped = False  # `restore` has something to do
        self.on_compile: list[Callable[[], None]] = []  # called once, when torch.compile first meets the user's code
        self._modules: dict[str, list[tuple[CodeType, CodeType]]] = {}  # by file, until one of its functions is read
        self._pairs: dict[int, tuple[CodeType, CodeType]] = {}  # rewritten and original code, by the id of either
        self._swapped: WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]] = WeakKeyDictionary()
        self._busy: set[int] = set()  # threads whose reads are this object's own
        self._is_installed = False

        def on_audit(event: str, args: tuple[Any, ...], is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            if event == "object.__getattr__" and args[1] == "__code__" and not is_finalizing():
                self._on_read(args[0])

        self.on_audit = on_audit

    def add(self, rewritten: CodeType, original: CodeType) -> None:
        """Both are a whole module's."""
        self._modules.setdefault(rewritten.co_filename, []).append((rewritten, original))
        if not self._is_installed:
            self._is_installed = True
            sys.addaudithook(self.on_audit)

    def restore(self) -> None:
        self.has_swapped = False
        for reference in self._swapped.keyrefs():  # a copy made in one go, as another thread may add to it
            function = reference()
            pair = function and self._swapped.pop(function, None)
            if function and pair and self._code_of(function) is pair[1]:
                function.__code__ = pair[0]

    def is_original(self, code: CodeType) -> bool:
        """Whether a frame with this code runs in the place of rewritten code."""
        return (pair := self._pairs.get(id(code))) is not None and pair[1] is code

    def note_compile(self) -> None:
        while self.on_compile:
            self.on_compile.pop()()

    def _code_of(self, function: FunctionType) -> CodeType:
        self._busy.add(get_ident())
        try:
            return function.__code__
        finally:
            self._busy.discard(get_ident())

    def _on_read(self, function: Any) -> None:
        if get_ident() in self._busy or type(function) is not FunctionType:
            return
        code = self._code_of(function)
        if code.co_filename in self._modules:
            self._pair_functions(code.co_filename)
        if not (pair := self._pairs.get(id(code))):
            return
        reader = sys._getframe(1).f_back
        if reader and reader.f_globals is vars(inspect) and reader.f_code.co_name in _HEADER_READERS:
            return
        if code is pair[1] and function not in self._swapped:
            pass  # it keeps the original for good
        elif _is_under_dynamo(reader):  # its guards would take a restored function for a new one
            self._swapped.pop(function, None)
            self.note_compile()
        else:
            self._swapped[function], self.has_swapped = pair, True
        # Last, since Python switches threads only at calls and loops, and so no `restore` can come before the read.
        function.__code__ = pair[1]

    def _pair_functions(self, file: str) -> None:
        for rewritten, original in list(self._modules.get(file, ())):
            originals = {(each.co_qualname, each.co_firstlineno): each for each in _definitions(original)}
            for each in _definitions(rewritten):
                if (twin := originals.get((each.co_qualname, each.co_firstlineno))) and twin != each:
                    self._pairs[id(each)] = self._pairs[id(twin)] = each, twin
        self._modules.pop(file, None)


def _definitions(code: CodeType) -> Iterator[CodeType]:
    """No two begin on one line. Lambdas may, but are not rewritten."""
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from [each] if not each.co_name.startswith("<") else []
            yield from _definitions(each)


def _is_under_dynamo(frame: FrameType | None) -> bool:
    while frame and _DYNAMO not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


registry = OriginalCode()  # an audit hook lasts as long as the process
