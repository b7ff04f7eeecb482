"""The comparisons that decide whether the user's source saves, and the calls with which it looks for a checkpoint.

These are only candidates. A launch shows which of them run, and what they compare.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from instep.check.resume import events
from instep.check.resume.analysis import signs, source
from instep.report.places import Place

_LOOKS = events.PATH_TESTS | {"glob", "iglob", "rglob", "listdir", "iterdir", "scandir"}
_LOADS_TRAINING_STATE = {"load_state", "load_checkpoint", "set_state_dict", "set_optimizer_state_dict"}
_TRAINERS_ARGUMENTS = {"resume_from_checkpoint", "ckpt_path"}
_MOST_HOPS = 3  # from a condition, through variables and functions, to what it rests on
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True)
class SaveCondition:
    """One `if` that a save depends on."""

    place: Place
    saves: frozenset[tuple[str, int]]  # the files and lines of the calls that it decides
    comparisons: dict[str, bool]  # by site, the result that leads to the save
    in_file_name: frozenset[tuple[str, int]]  # the sites and sides whose variables may name the checkpoint


class Program:
    """The user's files. Calls are followed by the functions' names."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = {node: file for file in sorted(files) for node in source.nodes_of(file)}
        self._parents = {child: node for node in self._files for child in ast.iter_child_nodes(node)}
        self._functions: dict[str | None, list[ast.AST]] = defaultdict(list)
        self._calls: dict[str | None, list[ast.Call]] = defaultdict(list)
        self._values: dict[tuple[str, str | None], list[ast.expr]] = defaultdict(list)  # by file and variable
        self._libraries: set[tuple[str, str]] = set()  # by file, the names of imported modules that are not the user's
        own = {part for file in set(self._files.values()) for part in PurePath(file).with_suffix("").parts}
        for node, file in self._files.items():
            if isinstance(node, _FUNCTIONS):
                self._functions[node.name].append(node)
            elif isinstance(node, ast.Call):
                self._calls[source.name_of(node.func)].append(node)
            elif isinstance(node, ast.Import):
                imported = (each for each in node.names if each.name.rpartition(".")[2] not in own)
                self._libraries |= {(file, each.asname or each.name) for each in imported}
            elif isinstance(node, source.Assignment) and node.value:
                for name in source.targets_of(node):
                    self._values[file, name].append(node.value)
        calls = [call for each in self._calls.values() for call in each]
        self._serializers = [each for each in calls if signs.may_save(_spelling(each))]
        self._restorers = list(filter(self._restores_progress, calls))

    @property
    def restores_progress(self) -> bool:
        return bool(self._restorers)

    def unreached(self, stacks: Iterable[Place]) -> list[SaveCondition]:
        """The conditions of the saves that are in none of these stacks."""
        reached = {(each.file, each.line) for each in stacks}
        return [each for each in self._conditions() if not each.saves & reached]

    def unreached_save(self, stacks: Iterable[Place]) -> Place | None:
        reached = {(each.file, each.line) for each in stacks}
        unreached = [each for each in self._serializers if not self._lines([each]) & reached]
        of_state = (each for each in unreached if self._holds_state(each))
        return self._place(next(of_state, unreached[0])) if unreached else None

    @cached_property
    def looks(self) -> frozenset[str]:
        """The calls that ask the file system whether there is a checkpoint with more than weights."""
        sources = self._behind(argument for each in self._restorers for argument in each.args)
        loads = [each for each in sources if isinstance(each, ast.Call) and signs.may_load(_spelling(each))]
        calls = self._with_callers([*self._restorers, *loads])
        roots = {test.test for each in calls for test, _ in self._tests_around(each)}
        roots |= {argument for each in calls for argument in (*each.args, *(word.value for word in each.keywords))}
        parts = self._behind(roots)
        found = [each for each in parts if isinstance(each, ast.Call) and source.name_of(each.func) in _LOOKS]
        for call in calls:
            tried = (each for each, child in self._around(call) if isinstance(each, ast.Try) and child in each.body)
            found += [part for each in tried if _goes_on(each) for part in _calls_in(each.body[0])]
        return frozenset(map(self._site, found))

    def _restores_progress(self, call: ast.Call) -> bool:
        """It loads more than weights: something that is stepped, one part after another, or a trainer's state."""
        function = call.func
        if isinstance(function, ast.Attribute) and function.attr == "load_state_dict":
            stepped = (each.func.value for each in self._calls.get("step", ()) if isinstance(each.func, ast.Attribute))
            loops = (each for each, _ in self._around(call) if isinstance(each, ast.For))
            varies = any(source.names_in(each.target) & _identifiers(function.value) for each in loops)
            return varies or source.name_of(function.value) in {*map(source.name_of, stepped)} - {None}
        is_a_librarys = (name := source.name_of(function)) in _LOADS_TRAINING_STATE and name not in self._functions
        return is_a_librarys or any(each.arg in _TRAINERS_ARGUMENTS for each in call.keywords)

    def _holds_state(self, save: ast.Call) -> bool:
        """A profiler's output or a cache is written with the same calls as a checkpoint."""
        calls = (each for each in self._behind(save.args) if isinstance(each, ast.Call))
        return any((source.name_of(each.func) or "").endswith("state_dict") for each in calls)

    def _is_a_librarys(self, call: ast.Call) -> bool:
        """`json.load` is not the user's function `load`."""
        function = call.func
        return (
            isinstance(function, ast.Attribute) and (self._files[call], ast.unparse(function.value)) in self._libraries
        )

    def _with_callers(self, calls: list[ast.Call]) -> list[ast.Call]:
        found, followed = list(calls), set()
        for call in found:  # it grows
            for each, _ in self._around(call):
                if isinstance(each, _FUNCTIONS) and each.name not in followed:
                    followed.add(each.name)
                    found += [other for other in self._calls.get(each.name, ()) if not self._is_a_librarys(other)]
        return found

    def _conditions(self) -> Iterator[SaveCondition]:
        decided: dict[tuple[ast.If, bool], list[ast.Call]] = {}
        for call in self._with_callers(self._serializers):
            for test in self._tests_around(call):
                decided.setdefault(test, []).append(call)
        for (statement, wanted), calls in decided.items():
            if found := dict(self._comparisons(statement.test, wanted, _MOST_HOPS)):
                named = self._formatted(calls)
                sides = ((each, *side) for each in found for side in enumerate([each.left, *each.comparators]))
                yield SaveCondition(
                    self._place(statement),
                    self._lines(calls),
                    {self._site(each): result for each, result in found.items()},
                    frozenset((self._site(each), side) for each, side, part in sides if source.names_in(part) & named),
                )

    def _around(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node that holds this one, up to its function, with the child that leads there."""
        while not isinstance(node, _FUNCTIONS) and (parent := self._parents.get(node)):
            yield parent, node
            node = parent

    def _tests_around(self, call: ast.Call) -> Iterator[tuple[ast.If, bool]]:
        """Each with the result that lets the call run."""
        for parent, child in self._around(call):
            if isinstance(parent, ast.If) and child is not parent.test:
                yield parent, child in parent.body
            for block in (getattr(parent, name, None) for name in ("body", "orelse")):
                for each in block[: block.index(child)] if isinstance(block, list) and child in block else ():
                    if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Return | ast.Continue):
                        yield each, False

    def _comparisons(self, test: ast.expr, wanted: bool, hops: int) -> Iterator[tuple[ast.Compare, bool]]:
        match test:
            case ast.Compare(_, [operator]) if not isinstance(operator, ast.Is | ast.IsNot):
                if not any(isinstance(each, ast.Mod) for each in ast.walk(test)):  # that is an interval
                    yield test, wanted
            case ast.UnaryOp(ast.Not(), operand):
                yield from self._comparisons(operand, not wanted, hops)
            case ast.BoolOp(_, values):
                for each in values:
                    yield from self._comparisons(each, wanted, hops)
            case _ if hops:
                for each in self._values_of(test):
                    yield from self._comparisons(each, wanted, hops - 1)

    def _values_of(self, node: ast.AST) -> list[ast.expr]:
        """What a variable is given in its file, or what a function of the user's returns."""
        if isinstance(node, ast.Name | ast.Attribute):
            return self._values.get((self._files[node], source.name_of(node)), [])
        body = (part for each in self._functions.get(self._called(node), ()) for part in ast.walk(each))
        return [each.value for each in body if isinstance(each, ast.Return) and each.value]

    def _called(self, call: ast.AST) -> str | None:
        return source.name_of(call.func) if isinstance(call, ast.Call) and not self._is_a_librarys(call) else None

    def _behind(self, nodes: Iterable[ast.AST]) -> set[ast.AST]:
        """Each variable and function is followed once, since a large program repeats their names many times."""
        found = newest = _parts(nodes)
        for _ in range(_MOST_HOPS):
            named = (each for each in newest if isinstance(each, ast.Name | ast.Attribute))
            variables = {(self._files[each], source.name_of(each)) for each in named}
            values = (value for each in variables for value in self._values.get(each, ()))
            functions = (each for name in set(map(self._called, newest)) for each in self._functions.get(name, ()))
            newest = _parts(each for each in (*values, *functions) if each not in found) - found
            found = found | newest
        return found

    def _formatted(self, calls: Collection[ast.Call]) -> set[str]:
        parts = self._behind(each for call in calls for each in call.args)
        return {name for each in parts if isinstance(each, ast.FormattedValue) for name in source.names_in(each.value)}

    def _lines(self, calls: Iterable[ast.Call]) -> frozenset[tuple[str, int]]:
        return frozenset(
            (self._files[each], line) for each in calls for line in range(each.lineno, (each.end_lineno or 0) + 1)
        )

    def _place(self, node: ast.stmt | ast.expr) -> Place:
        return source.place_of(self._files[node], node)

    def _site(self, node: ast.expr) -> str:
        return events.expression_site(node, self._place(node).source)


def _spelling(call: ast.Call) -> str:
    """As the signs expect it, with the names of its keywords and no other argument."""
    return f"{ast.unparse(call.func)}({', '.join(each.arg or '' for each in call.keywords)})"


def _parts(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    return {part for each in nodes for part in ast.walk(each)}


def _goes_on(statement: ast.Try) -> bool:
    return any(not isinstance(each.body[-1], ast.Raise) for each in statement.handlers)


def _calls_in(statement: ast.stmt) -> list[ast.Call]:
    return [each for each in ast.walk(statement) if isinstance(each, ast.Call)]


def _identifiers(node: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def seeks_a_checkpoint(recorded: Collection[events.ResumeEvent]) -> bool:
    """A path that is there and from which nothing is then loaded is an input, such as a tokenizer's folder."""
    has_loaded = any(isinstance(each, events.Deserialized) for each in recorded)
    return any(isinstance(each, events.Looked) and (has_loaded or not each.exists) for each in recorded)


def follows_progress(seen: Iterable[events.Compared]) -> int | None:
    """The side of a comparison that stands still, if the other counts the job's progress and has not come that far."""
    seen = list(seen)
    for side in (0, 1) if len({each.result for each in seen}) == 1 else ():
        moving = [number for each in seen if (number := each.sides[1 - side]) is not None]
        is_count = all(isinstance(each, int) for each in moving)  # a loss falls too
        is_steady = moving == sorted(moving) or (is_count and moving == sorted(moving, reverse=True))
        if len({*moving}) > 1 and is_steady and len({each.sides[side] for each in seen}) == 1:
            return side
    return None
