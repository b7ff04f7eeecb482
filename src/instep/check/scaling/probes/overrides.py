"""Has the reference read another batch size or number of ranks, as the author would by changing that number."""

import ast

import msgspec

from instep.check.scaling import events
from instep.check.scaling.analysis import data_flow
from instep.instrument import source_rewriting


def install(override: events.Override) -> None:
    name = f"override-{events.text_key(msgspec.json.encode(override).decode())}"  # it keys the cache of compiled code
    source_rewriting.add_pass(name, lambda tree, text: rewrite(override, tree, text))


def rewrite(override: events.Override, tree: ast.Module, text: str) -> ast.Module:
    if spans := override.spans.get(events.text_key(text)):
        _Reads(override, set(spans)).visit(tree)
    return tree


class _Reads(ast.NodeTransformer):
    def __init__(self, override: events.Override, spans: set[events.Span]) -> None:
        self._spans = spans
        self._replace = f"(lambda n: {override.new} if n.__class__ is (0).__class__ and n == {override.old} else n)()"

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.pattern):
            return node
        self.generic_visit(node)
        if not (isinstance(node, ast.expr) and data_flow.is_read(node) and events.span_of(node) in self._spans):
            return node
        call = ast.parse(self._replace, mode="eval").body
        for each in ast.walk(call):
            ast.copy_location(each, node)
        call.args = [node]  # type: ignore[attr-defined]
        return call
