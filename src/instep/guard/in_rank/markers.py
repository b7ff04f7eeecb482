"""Rewrites a module so that it tells which way its branches go.

A marker is `if SWITCH: MARK(code)`, with one switch for each function and loop. These names are built-ins, so that the
module's own names stay as they were. No condition is evaluated twice, no local is added and no `try` is introduced, so
that torch.compile sees the same program. The input tree is never changed, which lets a hot loop fall back on its
original nodes. Each new node is given its location here, as a search for those without one is slow.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from instep.guard import events
from instep.guard.events import JOIN, TAKEN, UNTAKEN, MarkerSite, SiteKind
from instep.guard.in_rank import hints, syntax
from instep.instrument import source_rewriting

N = TypeVar("N", bound=ast.AST)
Location = dict[str, Any]  # the attributes that say where a node is

MARK, BACK, ORDER = "__instep_mark__", "__instep_back__", "__instep_order__"

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_LOOPS = ast.For, ast.AsyncFor, ast.While
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_BRANCHES = frozenset([ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, *_LOOPS, *_COMPREHENSIONS])
_NOT_IN_A_LEAF = frozenset([ast.ClassDef, ast.Global, ast.Nonlocal, ast.Lambda, *_FUNCTIONS, *_LOOPS])
_CALLS, _CALLS_AND_CHOICES = frozenset([ast.Call]), frozenset([ast.Call, ast.IfExp])
_LOAD, _AND, _OR = ast.Load(), ast.And(), ast.Or()
_KEEPS_ORDER = re.compile(r"enumerate|list|tuple|zip|tqdm|reversed")


def switch_name(source: int, region: int) -> str:
    return f"__instep_{source:x}_{region}__"


def rewrite(tree: ast.Module, text: str) -> ast.Module:
    rewriter = _MarkerRewriter(text)
    body = rewriter.block(tree.body, _Scope(rewriter.add("function", tree, None), 0))
    if len(rewriter.sites) == 1:
        return tree
    sites = msgspec.msgpack.encode(rewriter.sites)
    regions = tuple({site.region for site in rewriter.sites})
    enter = f"__import__('instep.guard.in_rank.branches', fromlist=['enter']).enter({rewriter.key}, {regions}, b'')"
    prologue: Any = ast.parse(enter).body[0]
    prologue.value.args[2].value = sites
    for node in ast.walk(prologue):
        ast.copy_location(node, tree.body[0])
    start = source_rewriting.preamble_length(tree)
    return ast.Module([*body[:start], prologue, *body[start:]], tree.type_ignores)


class _Scope(NamedTuple):
    site: int
    region: int
    exit: int | None = None  # the function whose returns are marked
    no_grad: bool = False

    def inside(self, site: int) -> "_Scope":
        return _Scope(site, *self[1:])


def _with(node: N, **fields: Any) -> N:
    changed = type(node).__new__(type(node))
    changed.__dict__ = node.__dict__ | fields
    return changed


def _new(kind: type[N], at: Location, **fields: Any) -> N:
    """Twice as fast as the constructor."""
    node = kind.__new__(kind)
    node.__dict__ = at | fields
    return node


def _location(node: Any) -> Location:
    return {
        "lineno": node.lineno,
        "col_offset": node.col_offset,
        "end_lineno": node.end_lineno,
        "end_col_offset": node.end_col_offset,
    }


class _MarkerRewriter:
    def __init__(self, text: str) -> None:
        self.key = events.key(text, bits=events.TAG - events.SOURCE_SHIFT)
        self.sites: list[MarkerSite] = []
        self._lines = text.split("\n")

    def add(self, kind: SiteKind, node: ast.AST, scope: _Scope | None, shown: ast.AST | None = None) -> int:
        number = len(self.sites)
        region = scope.region if scope and kind != "loop" else number
        line, source, columns = hints.excerpt(shown or node, self._lines)
        span = getattr(node, "lineno", line), getattr(node, "end_lineno", line)
        hint = hints.of_site(node)
        self.sites.append(MarkerSite(kind, scope.site if scope else -1, region, line, span, source, columns, hint))
        return number

    def _switch(self, site: int, at: Location) -> ast.Name:
        return _new(ast.Name, at, id=switch_name(self.key, self.sites[site].region), ctx=_LOAD)

    def _call(self, function: str, site: int, role: int, at: Location, *args: ast.expr) -> ast.Call:
        code = _new(ast.Constant, at, value=events.marker(self.key, site, role))
        return _new(ast.Call, at, func=_new(ast.Name, at, id=function, ctx=_LOAD), args=[code, *args], keywords=[])

    def _mark(self, site: int, role: int) -> ast.stmt:
        line = self.sites[site].line
        at = {"lineno": line, "col_offset": 0, "end_lineno": line, "end_col_offset": 0}
        call = _new(ast.Expr, at, value=self._call(MARK, site, role, at))
        return _new(ast.If, at, test=self._switch(site, at), body=[call], orelse=[])

    def _after_mark(self, site: int, role: int, value: ast.expr) -> ast.expr:
        """`SWITCH and MARK(code) or value`. The mark returns None, and `value` is not asked for its truth."""
        at = _location(value)
        mark = _new(ast.BoolOp, at, op=_AND, values=[self._switch(site, at), self._call(MARK, site, role, at)])
        return _new(ast.BoolOp, at, op=_OR, values=[mark, value])

    def _either(self, site: int, marked: ast.expr, plain: ast.expr) -> ast.expr:
        at = _location(plain)
        return _new(ast.IfExp, at, test=self._switch(site, at), body=marked, orelse=plain)

    # Statements

    def block(self, statements: list[ast.stmt], scope: _Scope) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement, scope)]

    def _arm(self, site: int, role: int, statements: list[ast.stmt], scope: _Scope) -> list[ast.stmt]:
        return [self._mark(site, role), *self.block(statements, scope.inside(site))]

    def _statement(self, node: ast.stmt, scope: _Scope) -> Iterator[ast.stmt]:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield self._definition(node)
            case ast.If():
                site = self.add("if", node, scope, node.test)
                test = self._expression(node.test, scope.inside(site))
                body, orelse = self._arm(site, TAKEN, node.body, scope), self._arm(site, UNTAKEN, node.orelse, scope)
                yield from (_with(node, test=test, body=body, orelse=orelse), self._mark(site, JOIN))
            case ast.For() | ast.AsyncFor() | ast.While():
                yield from self._loop(node, scope)
            case ast.Try() | ast.TryStar():
                site = self.add("try", node, scope)
                inner = scope.inside(site)
                parts = {name: self.block(getattr(node, name), inner) for name in ("orelse", "finalbody")}
                parts["body"] = self._arm(site, TAKEN, node.body, scope)
                handlers = [self._choice("except", each, each.type or each, inner) for each in node.handlers]
                yield from (_with(node, handlers=handlers, **parts), self._mark(site, JOIN))
            case ast.Match():
                site = self.add("match", node, scope, node.subject)
                cases = [self._choice("case", each, each.pattern, scope.inside(site)) for each in node.cases]
                yield from (_with(node, cases=cases), self._mark(site, JOIN))
            case ast.With() | ast.AsyncWith():
                no_grad = scope.no_grad or hints.turns_grad_off(*(item.context_expr for item in node.items))
                yield from self._simple(_with(node, body=[]), scope._replace(no_grad=no_grad), node.body)
            case ast.Return() | ast.Expr(ast.Yield()) if scope.exit is not None:
                yield from self._exit(node, scope, scope.exit)
            case ast.Expr() | ast.Assign() | ast.AugAssign() | ast.AnnAssign(value=ast.expr()):
                yield from self._simple(node, scope)
            case _:
                yield node

    def _definition(self, node: ast.stmt) -> ast.stmt:
        if not isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            return node
        if isinstance(node, ast.ClassDef):
            return _with(node, body=[self._definition(each) for each in node.body])
        site = self.add("function", node, None)
        branches = syntax.contains(_BRANCHES, *node.body)
        scope = _Scope(site, site, site if branches else None, hints.turns_grad_off(*node.decorator_list))
        body = self.block(node.body, scope)
        if len(self.sites) == site + 1:
            self.sites.pop()
            return node
        return _with(node, body=[*body, self._mark(site, JOIN)] if branches else body)

    def _choice(self, kind: SiteKind, node: Any, shown: ast.AST, scope: _Scope) -> Any:
        return _with(node, body=self._arm(self.add(kind, node, scope, shown), TAKEN, node.body, scope))

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: _Scope) -> Iterator[ast.stmt]:
        site = self.add("loop", node, scope, node.test if isinstance(node, ast.While) else node.iter)
        body = self._arm(site, TAKEN, node.body, scope._replace(region=site))
        marked = _with(node, body=body, orelse=[self._mark(site, UNTAKEN), *self.block(node.orelse, scope)])
        if isinstance(marked, ast.For):
            marked.iter = self._ordered(site, marked.iter)
        if syntax.contains(_NOT_IN_A_LEAF, *node.body, *node.orelse):
            yield marked
        else:
            yield _new(ast.If, at := _location(node), test=self._switch(site, at), body=[marked], orelse=[node])
        yield self._mark(site, JOIN)

    def _exit(self, node: Any, scope: _Scope, function: int) -> Iterator[ast.stmt]:
        """Mark the moment at which control goes back to the caller, which is after the value has been computed."""
        holder = node if isinstance(node, ast.Return) else node.value
        if holder.value is None or not syntax.contains(_CALLS_AND_CHOICES, holder.value):
            yield from (self._mark(function, JOIN), node)
            return
        marked = self._call(BACK, function, JOIN, _location(holder.value), self._expression(holder.value, scope))
        changed = _with(holder, value=self._either(function, marked, holder.value))
        yield changed if holder is node else _with(node, value=changed)

    def _simple(self, node: Any, scope: _Scope, body: list[ast.stmt] | None = None) -> Iterator[ast.stmt]:
        below = syntax.walk(node)
        if act := hints.act_of(node, below, scope.no_grad):
            yield self._mark(self.add(act, node, scope), TAKEN)
        join = []
        if not _BRANCHES.isdisjoint(map(type, below)):
            site = self.add("statement", node, scope)
            inner = scope.inside(site)
            node = self._children(node, inner) if body is not None else self._value(node, inner)
            join = [self._mark(site, JOIN)]
        yield from [node, *join] if body is None else [_with(node, body=[*join, *self.block(body, scope)])]

    def _value(self, node: Any, scope: _Scope) -> Any:
        return _with(node, value=self._expression(node.value, scope))

    # Expressions

    def _expression(self, node: Any, scope: _Scope) -> Any:
        match node:
            case ast.IfExp():
                site = self.add("if", node, scope, node.test)
                inner = scope.inside(site)
                body = self._after_mark(site, TAKEN, self._expression(node.body, inner))
                orelse = self._after_mark(site, UNTAKEN, self._expression(node.orelse, inner))
                return _with(node, test=self._expression(node.test, inner), body=body, orelse=orelse)
            case ast.BoolOp(values=[first, *rest]):
                operands = [self._operand(each, before, scope) for before, each in zip(node.values, rest, strict=False)]
                return _with(node, values=[self._expression(first, scope), *operands])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, scope)
            case ast.Lambda() | ast.Constant() | ast.Name() | ast.JoinedStr():
                return node
        return self._children(node, scope) if isinstance(node, ast.AST) else node

    def _children(self, node: N, scope: _Scope) -> N:
        changed = {}
        for name in syntax.fields_of(type(node)):  # type: ignore[arg-type]
            old: Any = getattr(node, name, None)
            if isinstance(old, list):
                new = [self._expression(each, scope) for each in old]
            else:
                new = self._expression(old, scope)
            if new != old:
                changed[name] = new
        return _with(node, **changed) if changed else node

    def _operand(self, node: ast.expr, decider: ast.expr, scope: _Scope) -> ast.expr:
        # Only a call can hide a collective. An inner `and` or `or` is left whole, as its truth would be asked twice.
        if isinstance(node, ast.BoolOp) or not syntax.contains(_CALLS, node):
            return self._expression(node, scope)
        return self._after_mark(self.add("operand", node, scope, decider), TAKEN, self._expression(node, scope))

    def _comprehension(self, node: Any, scope: _Scope) -> ast.expr:
        names = ("key", "value") if isinstance(node, ast.DictComp) else ("elt",)
        if not syntax.contains(_CALLS, *(getattr(node, name) for name in names)):
            return node
        site = self.add("loop", node, scope, node.generators[0].iter)
        inner = _Scope(site, site)
        generators = [self._clause(each, site, inner, _location(node)) for each in node.generators]
        generators[0].iter = self._ordered(site, generators[0].iter)
        parts = {name: self._expression(getattr(node, name), inner) for name in names}
        return self._either(site, _with(node, generators=generators, **parts), node)

    def _clause(self, node: ast.comprehension, loop: int, scope: _Scope, at: Location) -> ast.comprehension:
        filters = [self._after_mark(loop, TAKEN, ast.copy_location(ast.Constant(True), node.iter))]
        for test in node.ifs:
            site = self.add("if", test, scope)
            taken, untaken = (
                self._after_mark(site, role, ast.copy_location(ast.Constant(role), test)) for role in (1, 0)
            )
            filters.append(_new(ast.IfExp, at, test=test, body=taken, orelse=untaken))
        return _with(node, ifs=filters)

    def _ordered(self, loop: int, items: ast.expr) -> ast.expr:
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name):
            if items.func.id in ("range", "sorted"):
                return items
            if _KEEPS_ORDER.fullmatch(items.func.id) and items.args and not isinstance(items.args[0], ast.Starred):
                return _with(items, args=[self._ordered(loop, items.args[0]), *items.args[1:]])
        return self._either(loop, self._call(ORDER, loop, TAKEN, _location(items), items), items)
