"""The pass that lets `check` shorten the user's loops and fix their sources of nondeterminism.

It only wraps expressions in calls of the object named HOOK, which hands most values back untouched.
"""

import ast
from collections.abc import Iterator

HOOK = "__instep_check__"

# Functions whose result depends on the order of their arguments' elements, and those that only pass a loop's on.
_ORDERED = {
    *("sorted", "min", "max", "sum", "list", "tuple", "enumerate", "zip", "iter", "map", "filter", "reduce"),
    *("Counter", "deque", "join", "extend", "update", "fromkeys", "fromiter", "nlargest", "nsmallest"),
    *("chain", "islice", "cycle", "product", "combinations", "permutations", "batched"),
    *("ModuleList", "ParameterList"),
}
_TRANSPARENT = {"enumerate", "tqdm", "track"}
CALLS = {
    "empty": ("empty", "empty_like", "new_empty", "empty_strided", "to_empty", "skip_init"),
    "legacy": ("Tensor", "FloatTensor", "DoubleTensor", "HalfTensor", "ndarray"),
    "clock": ("time", "time_ns", "now", "utcnow", "today"),
    "timer": ("monotonic", "perf_counter"),
    "listed": ("listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir"),
    "hashed": ("hash",),
    "completed": ("as_completed", "imap_unordered"),
}
_METHODS = {name: method for method, names in CALLS.items() for name in names}


def rewrite(tree: ast.Module, text: str) -> ast.Module:
    return _HookInserter(defined_names(tree), _divisors(tree)).visit(tree)


def defined_names(tree: ast.Module) -> set[str]:
    """The file's own functions and classes, which may be named like a library's and do something else."""
    nodes = list(ast.walk(tree))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)} - imported


def _tested_remainders(node: ast.AST) -> Iterator[tuple[ast.BinOp, int | None]]:
    """Those that this node asks whether an interval has ended, each with the value that says so.

    None stands for the interval less one.
    """
    match node:
        case ast.Compare(ast.BinOp(_, ast.Mod(), interval) as tested, [ast.Eq() | ast.NotEq()], [wanted]):
            if isinstance(wanted, ast.Constant) and type(wanted.value) is int:
                yield tested, wanted.value
            elif ast.dump(wanted) == ast.dump(ast.BinOp(interval, ast.Sub(), ast.Constant(1))):
                yield tested, None
        case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
            for each in test.values if isinstance(test, ast.BoolOp) else [test]:
                if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod):
                    yield each, 0


def _divisors(tree: ast.Module) -> set[str]:
    """The variables that the file divides by, other than to test a remainder. Such a one may be an epoch's length."""
    nodes = list(ast.walk(tree))
    tested = {remainder for node in nodes for remainder, _ in _tested_remainders(node)}
    divisions = (node for node in nodes if isinstance(node, ast.BinOp) and node not in tested)
    found = [node.right for node in divisions if isinstance(node.op, ast.FloorDiv | ast.Mod)]
    found += [node.args[-1] for node in nodes if isinstance(node, ast.Call) and _name(node) == "divmod" and node.args]
    return {ast.dump(each) for each in found if not isinstance(each, ast.Constant)}


def hooked(method: str, node: ast.expr, *parts: ast.expr, owner: str = HOOK) -> ast.expr:
    hook = ast.Attribute(ast.Name(owner, ast.Load()), method, ast.Load())
    call = ast.Call(hook, list(parts) or [node], [])
    for each in (call, hook, hook.value):
        ast.copy_location(each, node)
    # Python gives a method call the line on which its attribute ends.
    for each in (hook, hook.value):
        each.end_lineno, each.end_col_offset = node.lineno, node.col_offset
    return call


def _name(call: ast.expr) -> str:
    function = call.func if isinstance(call, ast.Call) else None
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")


def _reads_dtype(test: ast.expr) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "dtype" for node in ast.walk(test))


class _HookInserter(ast.NodeTransformer):
    def __init__(self, defined: set[str], divisors: set[str]) -> None:
        self._defined, self._divisors = defined, divisors
        self._tested: dict[ast.BinOp, int | None] = {}

    def generic_visit(self, node: ast.AST) -> ast.AST:
        self._tested.update(_tested_remainders(node))
        return super().generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._looped(node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Lt | ast.LtE):
            node.test = hooked("goes_on", node.test)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        if _reads_dtype(node.test):
            node.test = hooked("dtype_holds", node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.body[0], ast.Raise) and _reads_dtype(node.test):
            node.test = hooked("dtype_fails", node.test)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if node not in self._tested:
            return self.generic_visit(node)
        facts = node.col_offset, ast.dump(node.right) in self._divisors, self._tested[node]
        self.generic_visit(node)
        return hooked("remainder", node, node.left, node.right, *map(ast.Constant, facts))

    def _looped(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call) and _name(node) in _TRANSPARENT - self._defined and node.args:
            if not isinstance(node.args[0], ast.Starred):
                node.args[0] = self._looped(node.args[0])
            return node
        return hooked("loop", node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = hooked("order", node.iter)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = hooked("order", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = _name(node)
        if name in _ORDERED:
            node.args = [each if isinstance(each, ast.Starred) else hooked("order", each) for each in node.args]
        elif name == "pop" and not node.args:
            node.func = hooked("popped", node.func)
        elif name in _METHODS:
            node.func = hooked(_METHODS[name], node.func)
        return node
