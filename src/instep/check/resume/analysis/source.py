"""Where the user's source assigns a variable, and what it decides with it."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache

from instep.check.resume.events import ScriptVariable
from instep.report.places import Place

Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign

_ORDERINGS = ast.Lt, ast.LtE, ast.Gt, ast.GtE
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def nodes_of(file: str) -> list[ast.AST]:
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=32)
def _parsed(text: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def place_of(file: str, node: ast.stmt | ast.expr) -> Place:
    return Place(file, node.lineno, source=linecache.getline(file, node.lineno).rstrip())


def assignments(variable: ScriptVariable) -> list[Assignment]:
    """In the order of the file. Those in the variable's own function or class, if it has some."""
    nodes = nodes_of(variable.file)
    scopes = [each for each in nodes if isinstance(each, _SCOPES) and each.name == variable.scope]
    own = assigning([node for scope in scopes for node in ast.walk(scope)], variable.identifier)
    return own or assigning(nodes, variable.identifier)


def first_assignment(variable: ScriptVariable | None) -> Place | None:
    found = assignments(variable) if variable else []
    return place_of(variable.file, found[0]) if variable and found else None


def initialization(variable: ScriptVariable) -> Place | None:
    """The line that chooses its first value. If its class only stores an argument, that line makes the object."""
    nodes, first = nodes_of(variable.file), next(iter(assignments(variable)), None)
    constructors = (each for each in nodes if isinstance(each, ast.FunctionDef) and each.name == "__init__")
    arguments = {
        argument.arg
        for each in constructors
        if first in each.body
        for argument in each.args.args[: len(each.args.args) - len(each.args.defaults)]
    }
    value = first and first.value
    values = value.elts if isinstance(value, ast.Tuple) else [value]
    calls = [each for each in nodes if isinstance(each, ast.Call) and name_of(each.func) == variable.scope]
    if len(calls) == 1 and all(isinstance(each, ast.Name) and each.id in arguments for each in values):
        return place_of(variable.file, calls[0])
    return first_assignment(variable)


def restoration(variable: ScriptVariable) -> Place | None:
    """The last line that computes a new value for it, where an earlier one gave it its first."""
    later = [each for each in assignments(variable)[1:] if isinstance(each, ast.Assign)]
    computed = [each for each in later if not isinstance(each.value, ast.Constant)]
    computed = [each for each in computed if _reads_a_key(each)] or computed
    return place_of(variable.file, computed[-1]) if computed else None


def loading_method(variable: ScriptVariable) -> Place | None:
    """The `load_state_dict` of the class whose attribute it is."""
    classes = (each for each in nodes_of(variable.file) if isinstance(each, ast.ClassDef))
    methods = (part for each in classes if each.name == variable.scope for part in each.body)
    found = (each for each in methods if isinstance(each, ast.FunctionDef) and each.name == "load_state_dict")
    return next((place_of(variable.file, each) for each in found), None)


def last_statement(file: str, owner: str, method: str) -> Place | None:
    """Of a method of the class with this qualified name."""
    classes = (
        each for each in nodes_of(file) if isinstance(each, ast.ClassDef) and each.name == owner.rpartition(".")[2]
    )
    methods = (part for each in classes for part in each.body if isinstance(part, ast.FunctionDef))
    return next((place_of(file, each.body[-1]) for each in methods if each.name == method), None)


def handing_over(variable: ScriptVariable) -> Place | None:
    """The first statement that gives it, or its `state_dict`, to a function of the script's or to `load_state_dict`."""
    nodes = nodes_of(variable.file)
    takers = {"load_state_dict", *(each.name for each in nodes if isinstance(each, ast.FunctionDef))}
    calls = [(each, each.value) for each in nodes if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    found = [
        statement
        for statement, call in calls
        if name_of(call.func) in takers
        and any(variable.identifier in map(name_of, ast.walk(each)) for each in call.args)
    ]
    return place_of(variable.file, min(found, key=lambda each: each.lineno)) if found else None


def is_counted_up(variable: ScriptVariable) -> bool:
    return any(isinstance(each, ast.AugAssign) for each in assignments(variable))


def is_set_once(variable: ScriptVariable) -> bool:
    """It is given its first value, and no line could restore it."""
    return sum(not isinstance(each, ast.AugAssign) for each in assignments(variable)) == 1


def is_quotient(variable: ScriptVariable) -> bool:
    parts = (part for each in assignments(variable) for part in ast.walk(each))
    return any(isinstance(part, ast.Div | ast.FloorDiv) for part in parts)


def restoration_of_start(loop: Place, load: Place | None) -> Place | None:
    """The assignment that tells a `for` over a range where to begin, and that most closely follows the load."""
    nodes = nodes_of(loop.file)
    statement = next((each for each in nodes if isinstance(each, ast.For) and each.lineno == loop.line), None)
    calls = [each for each in ast.walk(statement.iter) if isinstance(each, ast.Call)] if statement else []
    starts = [each.args[0] for each in calls if len(each.args) > 1]
    names = {name for start in starts for name in names_in(start)}
    found = [each for name in names for each in assigning(nodes, name)]
    if not load:
        return None
    later = [each for each in found if each.lineno >= load.line and not isinstance(each.value, ast.Constant | ast.Name)]
    if later and load.file == loop.file:
        return place_of(loop.file, min(later, key=lambda each: each.lineno))
    return _restoration_elsewhere(names, loop, load)


def _restoration_elsewhere(names: set[str], loop: Place, load: Place) -> Place | None:
    """For a checkpoint that is read in another module, or is handed to a method such as `load_state_dict`."""
    files = dict.fromkeys((loop.file, load.file))
    found = [(file, each) for file in files for name in sorted(names) for each in assigning(nodes_of(file), name)]
    returned = (_returned(each, load) for _, each in found)
    keyed = (place_of(file, each) for file, each in found if _reads_a_key(each))
    return next(filter(None, returned), None) or next(keyed, None)


def _returned(assignment: Assignment, load: Place) -> Place | None:
    """The `return` that gives it its value, if it calls the function that reads the checkpoint."""
    name = load.function.rpartition(".")[2]
    if not isinstance(call := assignment.value, ast.Call) or name_of(call.func) != name:
        return None
    functions = (each for each in nodes_of(load.file) if isinstance(each, ast.FunctionDef))
    parts = (part for each in functions if each.name == name for part in ast.walk(each))
    later = (each for each in parts if isinstance(each, ast.Return) and each.lineno >= load.line)
    return next((place_of(load.file, each) for each in later if _reads_a_key(each)), None)


def _reads_a_key(statement: Assignment | ast.Return) -> bool:
    """As `saved["step"]` and `saved.get("step")` do."""
    parts = list(ast.walk(statement.value)) if statement.value else []
    keys = [each.slice for each in parts if isinstance(each, ast.Subscript)]
    keys += [each.args[0] for each in parts if isinstance(each, ast.Call) and name_of(each.func) == "get" and each.args]
    return any(isinstance(each, ast.Constant) and isinstance(each.value, str) for each in keys)


def count_of_skipped(loop: Place, load: Place | None, differing: set[str]) -> Place | None:
    """The assignment after the load of a variable that differs, and that decides which batches a `for` takes."""
    nodes = nodes_of(loop.file)
    statement = next((each for each in nodes if isinstance(each, ast.For) and each.lineno == loop.line), None)
    if statement is None or load is None:
        return None
    skips = [
        each.test for each in statement.body if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Continue)
    ]
    names = {name for each in (statement.iter, *skips) for name in names_in(each)}
    values = [each.value for name in names - differing for each in assigning(nodes, name) if each.value]
    names |= {name for each in values for name in names_in(each)}
    found = [each for name in names & differing for each in assigning(nodes, name) if isinstance(each, ast.Assign)]
    later = [
        each for each in found if load.line <= each.lineno < loop.line and not isinstance(each.value, ast.Constant)
    ]
    if later and load.file == loop.file:
        return place_of(loop.file, max(later, key=lambda each: each.lineno))
    return _restoration_elsewhere(names & differing, loop, load)


def loop_exit(variable: ScriptVariable) -> Place | None:
    """A test that ends a loop once the variable has grown or shrunk enough."""
    for node in nodes_of(variable.file):
        is_exit = isinstance(node, ast.While) or (
            isinstance(node, ast.If) and any(isinstance(each, ast.Break) for each in node.body)
        )
        if is_exit and isinstance(node, ast.While | ast.If) and any(_orderings(node.test, variable.identifier)):
            return place_of(variable.file, node)
    return None


def use_as_best(variable: ScriptVariable, saves: list[Place]) -> Place | None:
    """A test against the best value so far that does more than to keep that value: it saves, or counts failures."""
    name, file = variable.identifier, variable.file
    is_extremum = any(_is_extremum_of(each.value, name) for each in assignments(variable))
    for node in nodes_of(file):
        if isinstance(node, ast.Assign) and is_extremum and any(_orderings(node.value, name)):
            return place_of(file, node)
        if isinstance(node, ast.If) and (tests := list(_orderings(node.test, name))):
            inside = list(ast.walk(node))
            operands = {ast.unparse(part) for test in tests for part in ast.walk(test) if isinstance(part, ast.expr)}
            keeps = any(each.value and ast.unparse(each.value) in operands for each in assigning(inside, name))
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            saves_here = any(each.file == file and each.line in lines for each in saves)
            if (keeps or is_extremum) and (saves_here or any(isinstance(each, ast.AugAssign) for each in inside)):
                return place_of(file, node)
    return None


def _is_extremum_of(value: ast.expr | None, name: str) -> bool:
    return isinstance(value, ast.Call) and ast.unparse(value.func) in ("min", "max") and name in names_in(value)


def _orderings(test: ast.expr, name: str) -> Iterator[ast.Compare]:
    for each in ast.walk(test):
        if isinstance(each, ast.Compare) and isinstance(each.ops[0], _ORDERINGS):
            sides = (side.left if isinstance(side, ast.BinOp) else side for side in (each.left, *each.comparators))
            if name in map(name_of, sides):
                yield each


def assigning(nodes: list[ast.AST], name: str) -> list[Assignment]:
    found = [each for each in nodes if isinstance(each, Assignment) and name in targets_of(each)]
    return sorted(found, key=lambda each: each.lineno)


def targets_of(node: Assignment) -> list[str | None]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [name_of(part) for each in targets for part in (each.elts if isinstance(each, ast.Tuple) else [each])]


def name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def names_in(node: ast.expr) -> set[str]:
    """Of `self.epoch + 1`, only `epoch`."""
    owners = {each.value for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return {name for each in ast.walk(node) if each not in owners and (name := name_of(each))}
