"""Where a size in the user's code comes from: through assignments, arguments, returned values, attributes and keys.

A name says only which variable is meant. How it is spelt decides nothing, unless it is a library's.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp

_TAKE_A_SHAPE = {"view", "reshape", "expand", "repeat", "rand", "randn", "zeros", "ones", "empty"}  # batch size first
_MEASURE = {"len", "size", "numel"}


class Variable(NamedTuple):
    """Attributes and string keys of one name are one variable, whatever object holds them. So are globals."""

    owner: ast.AST | Literal["attribute", "global"]  # or the function or comprehension that binds it
    name: str


@dataclass
class Dependencies:
    """What some expressions are computed from."""

    expressions: set[ast.expr] = field(default_factory=set)
    variables: set[Variable] = field(default_factory=set)


class DataFlow:
    def __init__(self, texts: Mapping[str, str]) -> None:
        """The user's files, by path. One that cannot be parsed is left out."""
        self.texts = texts
        self.nodes: dict[ast.AST, str] = {}  # each with its file's path
        self._values: dict[Variable, list[ast.expr | Variable]] = defaultdict(list)
        self._reads: dict[ast.expr, list[Variable]] = {}
        self._counters: set[Variable] = set()
        self._functions: dict[str, list[Function]] = defaultdict(list)
        self._methods: set[Function] = set()
        self._classes: dict[str, list[ast.ClassDef]] = defaultdict(list)
        self._bound: dict[ast.AST, set[str]] = defaultdict(set)
        self._imported: dict[tuple[ast.AST, str], str] = {}  # by scope and name, the name that was imported
        self._scopes: dict[ast.AST, tuple[ast.AST, ...]] = {}  # innermost last
        for path, text in texts.items():
            with suppress(SyntaxError, ValueError, RecursionError):
                self._declare(ast.parse(text), path)
        for node in self.nodes:
            self._connect(node)

    def dependencies(self, starts: Iterable[ast.expr | Variable]) -> Dependencies:
        found, waiting = Dependencies(), list(starts)
        while waiting:
            each = waiting.pop()
            if isinstance(each, Variable):
                if each not in found.variables:
                    found.variables.add(each)
                    waiting += self._values.get(each, ())
            elif each not in found.expressions:
                found.expressions.add(each)
                waiting += self._reads.get(each) or self._operands(each)
        return found

    def constants(self, variables: Iterable[Variable]) -> set[Variable]:
        """Those that depend on no loop's counter, which passes through any size by chance."""
        return {each for each in variables if self._counters.isdisjoint(self.dependencies([each]).variables)}

    def reads(self, variables: set[Variable]) -> list[ast.expr]:
        return [node for node, read in self._reads.items() if not variables.isdisjoint(read)]

    def library_arguments(self, *names: str) -> Iterator[ast.expr]:
        """What is passed by one of these keywords, unless the user's own function or class declares that keyword."""
        for call in self.calls():
            for keyword in call.keywords:
                if keyword.arg in names and keyword.arg not in self._declared(call):
                    yield keyword.value

    def calls(self) -> Iterator[ast.Call]:
        return (node for node in self.nodes if isinstance(node, ast.Call))

    def _declare(self, tree: ast.Module, path: str) -> None:
        waiting: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(tree, (tree,))]
        outer: list[tuple[ast.AST, list[str]]] = []
        while waiting:
            node, scopes = waiting.pop()
            self.nodes[node], self._scopes[node], scope = path, scopes, scopes[-1]
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    self._bound[scope].add(name)
                case ast.alias():
                    self._bound[scope].add(node.asname or node.name)
                    self._imported[scope, node.asname or node.name] = node.name
                case ast.Global(names=names) | ast.Nonlocal(names=names):
                    outer.append((scope, names))
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._functions[node.name].append(node)
                    if isinstance(scope, ast.ClassDef) and "staticmethod" not in map(name_of, node.decorator_list):
                        self._methods.add(node)
                case ast.ClassDef():
                    self._classes[node.name].append(node)
            opens = isinstance(node, Function | ast.Lambda | ast.ClassDef | _Comprehension)
            for child in ast.iter_child_nodes(node):
                waiting.append((child, (*scopes, node) if opens else scopes))
        for scope, names in outer:
            self._bound[scope].difference_update(names)

    def _connect(self, node: ast.AST) -> None:
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, node.value)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                self._assign(target, value)
            case ast.AugAssign(op=ast.Add() | ast.Sub()):
                self._counters.update(self._variables(node.target))
            case ast.For() | ast.comprehension():
                self._counters.update(self._assign(node.target, node.iter))
            case ast.Return(value=ast.expr() as value) | ast.Yield(value=ast.expr() as value):
                self._values[Variable(self._scopes[node][-1], "return")].append(value)
            case ast.Dict():
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        self._values[Variable("attribute", key.value)].append(value)
            case ast.arguments():
                self._defaults(node)
            case ast.Call():
                self._pass_arguments(node)
        if isinstance(node, ast.expr) and is_read(node) and (variables := self._variables(node)):
            self._reads[node] = variables

    def _scope_of(self, node: ast.Name) -> ast.AST:
        *outer, innermost = self._scopes[node]
        visible = [each for each in outer if not isinstance(each, ast.ClassDef)] + [innermost]
        return next((each for each in visible[::-1] if node.id in self._bound[each]), visible[0])

    def _variables(self, node: ast.expr) -> list[Variable]:
        match node:
            case ast.Name(id=name):
                scope = self._scope_of(node)
                if isinstance(scope, ast.Module) or (scope, name) in self._imported:
                    return [Variable("global", self._imported.get((scope, name), name))]
                return [Variable("attribute" if isinstance(scope, ast.ClassDef) else scope, name)]
            case ast.Attribute(value=base, attr=name):
                may_be_module = isinstance(base, ast.Name) and (self._scope_of(base), base.id) in self._imported
                return [Variable("attribute", name), *[Variable("global", name)] * may_be_module]
            case (
                ast.Subscript(slice=ast.Constant(value=str(key)))
                | ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(key)), *_])
                | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(key)), *_])
            ):
                return [Variable("attribute", key)]
        return []

    def _assign(self, target: ast.expr, value: ast.expr) -> list[Variable]:
        if isinstance(target, ast.Tuple | ast.List):
            is_paired = isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts)
            values = getattr(value, "elts", []) if is_paired else [value] * len(target.elts)
            return [each for pair in zip(target.elts, values, strict=True) for each in self._assign(*pair)]
        for variable in (variables := self._variables(target)):
            self._values[variable].append(value)
        return variables

    def _defaults(self, node: ast.arguments) -> None:
        positional = zip([*node.posonlyargs, *node.args][::-1], node.defaults[::-1], strict=False)
        for parameter, default in (*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
            if default:
                self._values[Variable(self._scopes[node][-1], parameter.arg)].append(default)

    def _pass_arguments(self, call: ast.Call) -> None:
        keywords = {each.arg: each.value for each in call.keywords}
        for function in self._callees(call):
            names = _parameters(function)[function in self._methods :]
            given: dict[str, ast.expr | Variable] = {
                name: Variable("attribute", name) for name in names if None in keywords
            }
            given |= dict(zip(names, call.args, strict=False))
            given |= {name: keywords[name] for name in names if name in keywords}
            for name, value in given.items():
                self._values[Variable(function, name)].append(value)
        declared = {name for function in self._callees(call) for name in _parameters(function)}
        for keyword in call.keywords:  # of a dataclass, a dict or a namespace
            if keyword.arg and keyword.arg not in declared:
                self._values[Variable("attribute", keyword.arg)].append(keyword.value)

    def _callees(self, call: ast.Call) -> list[Function]:
        name = name_of(call.func)
        members = (member for each in self._classes.get(name, ()) for member in each.body)
        constructors = [each for each in members if isinstance(each, Function) and each.name == "__init__"]
        return [*self._functions.get(name, ()), *constructors] if name != "__init__" else []

    def _declared(self, call: ast.Call) -> set[str]:
        fields = (name for each in self._classes.get(name_of(call.func), ()) for name in self._bound[each])
        return {*fields, *(name for function in self._callees(call) for name in _parameters(function))}

    def _operands(self, node: ast.expr) -> Iterable[ast.expr | Variable]:
        """The parts of an expression that may decide its value, or its length if it is a batch."""
        match node:
            case ast.BinOp(op=ast.Add() | ast.Mult()):
                return node.left, node.right
            case ast.BinOp(left=operand) | ast.NamedExpr(value=operand) | ast.Starred(value=operand):
                return [operand]
            case ast.BoolOp():
                return node.values
            case ast.IfExp():
                return node.body, node.orelse
            case ast.Tuple() | ast.List():
                return node.elts[:1]
            case ast.Slice():
                return filter(None, (node.lower, node.upper))
            case ast.Subscript():
                is_computed = any(isinstance(each, ast.Name) for each in ast.walk(node.slice))
                return [node.slice if is_computed else node.value]
            case ast.ListComp() | ast.GeneratorExp():
                return [each.iter for each in node.generators]
            case ast.Call() if (name := name_of(node.func)) not in _MEASURE:
                if functions := self._functions.get(name):
                    return [Variable(each, "return") for each in functions]
                receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
                is_sampler = name == "BatchSampler" or name in self._classes  # whose first argument is the data
                arguments = node.args[:1] if name in _TAKE_A_SHAPE else node.args[is_sampler:]
                return [*receiver, *arguments, *(each.value for each in node.keywords)]
        return ()


def name_of(node: ast.expr) -> str:
    """`randn` for both `randn` and `torch.randn`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def is_read(node: ast.expr) -> bool:
    return not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _parameters(function: Function) -> list[str]:
    return [each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]
