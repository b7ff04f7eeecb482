"""Where the script reads its batch size and its number of ranks. Both are traced back from the calls that take them."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from instep.check.scaling import events
from instep.check.scaling.analysis.data_flow import DataFlow, Variable, name_of
from instep.report.places import Place, char_columns

# These names are torch's, the Trainer's and DeepSpeed's.
_BATCHING_CLASSES = ("DataLoader", "BatchSampler")
_BATCH_KEYWORDS = ("batch_size", "batch_sampler")
_BATCH_SETTINGS = ("per_device_train_batch_size", "train_micro_batch_size_per_gpu")


def read_files(paths: Iterable[str]) -> DataFlow:
    texts = {}
    for path in paths:
        with suppress(OSError, SyntaxError, UnicodeError):  # such as a file that the script wrote in its sandbox
            texts[os.path.abspath(path)] = decode_source(Path(path).read_bytes())
    return DataFlow(texts)


class BatchSizeReads:
    def __init__(self, flow: DataFlow, sizes: Sequence[events.BatchSizes]) -> None:
        """`sizes` are the reference's. Without a loader, they tell which calls made the batches."""
        self._flow = flow
        starts = [*flow.library_arguments(*_BATCH_KEYWORDS), *_loader_arguments(flow)]
        if not starts and any(each.place is None for each in sizes):
            starts.append(Variable("attribute", "batch_size"))  # a library made the loader from a configuration's keys
        starts += [Variable("attribute", name) for name in _BATCH_SETTINGS]
        # On one process the world size is 1 too, and it has a part in choosing a rank's rows.
        starts += [node for each in sizes if each.place and each.own > 1 for node in _running_at(flow, each.place)]
        self._reads = {*flow.reads(flow.constants(flow.dependencies(starts).variables)), *_loader_attributes(flow)}

    def override(self, sizes: events.BatchSizes) -> events.Override | None:
        return _override(self._flow, self._reads, sizes.own, sizes.joined)

    @property
    def lines(self) -> frozenset[tuple[str, int]]:
        return frozenset((self._flow.nodes[each], each.lineno) for each in self._reads)

    def divides_a_length(self, size: int) -> bool:
        """Whether the script divides some `len()` by its batch size, as it does to count an epoch's steps."""
        for node in self._flow.nodes:
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv):
                divisor = self._flow.dependencies([node.right]).expressions
                if not self._reads.isdisjoint(divisor) or any(_is_literal(each, size) for each in divisor):
                    dividend = self._flow.dependencies([node.left]).expressions
                    if any(isinstance(each, ast.Call) and name_of(each.func) == "len" for each in dividend):
                        return True
        return False


def literal_divisors(flow: DataFlow) -> frozenset[tuple[str, int, float]]:
    """The numbers that the script divides by as they are written, each after the file and line of its division."""
    found = set()
    for node, path in flow.nodes.items():
        match node:
            case (
                ast.BinOp(op=ast.Div(), right=ast.Constant(value=int() | float() as number))
                | ast.AugAssign(op=ast.Div(), value=ast.Constant(value=int() | float() as number))
                | ast.Call(
                    func=ast.Attribute(attr="div" | "div_"), args=[ast.Constant(value=int() | float() as number)]
                )
            ):
                found.add((path, node.lineno, float(number)))
    return frozenset(found)


def one_rank(flow: DataFlow, ranks: int) -> events.Override | None:
    """Has a script that spawns a constant number of ranks start one."""
    reads = flow.reads(flow.constants(flow.dependencies(flow.library_arguments("nprocs")).variables))
    for call in flow.calls():
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        passed = [each for each in getattr(given.get("args"), "elts", []) if _is_literal(each, ranks)]
        # A bare `nprocs=2` is left alone: other twos in the script may stand for it, and cannot be told from the rest.
        if "nprocs" in given and _is_literal(given["nprocs"], ranks) and len(passed) == 1:
            reads += [given["nprocs"], *passed]
    return _override(flow, reads, ranks, 1)


def _loader_arguments(flow: DataFlow) -> Iterator[ast.expr | Variable]:
    for call in flow.calls():
        if name_of(call.func) in _BATCHING_CLASSES:
            yield from call.args[1:2]
            if any(keyword.arg is None for keyword in call.keywords):
                yield Variable("attribute", "batch_size")


def _loader_attributes(flow: DataFlow) -> Iterator[ast.expr]:
    """`loader.batch_size`, which may have been given as a literal."""
    for node in flow.reads({Variable("attribute", "batch_size")}):
        made_by = flow.dependencies([node.value]).expressions if isinstance(node, ast.Attribute) else ()
        if any(isinstance(each, ast.Call) and name_of(each.func) in _BATCHING_CLASSES for each in made_by):
            yield node


def _running_at(flow: DataFlow, place: Place) -> list[ast.expr]:
    """The call or subscript that was running; or all of the line's, if its columns match none."""
    path = os.path.abspath(place.file)
    on_line = [
        node
        for node, file in flow.nodes.items()
        if isinstance(node, ast.Call | ast.Subscript) and file == path and place.line in (node.lineno, node.end_lineno)
    ]

    def columns(node: ast.expr) -> tuple[int, int]:
        return char_columns(
            place.source, node.col_offset, node.end_col_offset if node.end_lineno == place.line else None
        )

    running: list[ast.expr] = [each for each in on_line if each.lineno == place.line and columns(each) == place.columns]
    return running or list(on_line)


def _is_literal(node: ast.expr, number: int) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value == number


def _override(flow: DataFlow, reads: Iterable[ast.expr], old: int, new: int) -> events.Override | None:
    spans: dict[str, list[events.Span]] = {}
    for node in reads:
        spans.setdefault(flow.nodes[node], []).append(events.span_of(node))
    by_text = {events.text_key(flow.texts[path]): sorted(found) for path, found in sorted(spans.items())}
    return events.Override(old, new, by_text) if by_text else None
