"""Built records: damage never gives a traceback or a false "equal", and the matching holds for any change."""

import struct
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.recording import compare

from instep.cli import main
from instep.instrument import log
from instep.instrument.log import RecordError
from instep.record import events
from instep.report import github, html, terminal
from instep.report.places import Place

pytestmark = pytest.mark.quick

KINDS = ["batch", "op", "op", "output", "op", "gradient", "setting", "weights"]
SITES = [
    events.Site(kind, f"n{i}", "forward", place=Place("t.py", i + 1, "f", f"line{i}")) for i, kind in enumerate(KINDS)
]


def entries(rank=0, world=1, steps=3, change=None, repeats=1, launch="launch", chunk=4096):
    """`change` is the step and the position of an event with another result."""
    yield events.Start(events.FORMAT, events.RecordPlan(launch, "op"), rank, world, "MainProcess", 0.0)
    yield events.Facts(0, {"torch": "2"})
    size, number = len(SITES) * repeats, 0
    for step in range(steps):
        ids = np.stack([np.arange(size) % len(SITES), np.zeros(size)], 1).astype(events.ID_TYPE)
        values = np.zeros((size, 4), events.VALUE_TYPE)
        values[:, events.OUTPUTS] = 1 + step * size + np.arange(size)
        if change and change[0] == step:
            values[change[1], events.OUTPUTS] += 1 << 40
        for start in range(0, size, chunk):
            tables = ([], []) if number else (SITES, [""])
            rows = ids[start : start + chunk].tobytes(), values[start : start + chunk].tobytes()
            yield events.Events(number, step, start + chunk >= size, *tables, *rows, struct.pack("<2I", 2, 1))
            number += 1
    yield events.End(number)


def write(folder, items, name="rank-0"):
    folder.mkdir(exist_ok=True)
    writer = log.Writer(path := folder / f"{name}{events.SUFFIX}")
    for item in items:
        writer.write(item)
    writer.close()
    return path


def outcome(content, change=(2, 7)):
    """The exit status of a diff against a clean record, having shown the report in each way."""
    with tempfile.TemporaryDirectory() as name:
        a, b = write(Path(name, "a"), entries()), write(Path(name, "b"), entries(change=change))
        b.write_bytes(content(b.read_bytes()))
        try:
            report = compare(a.parent, b.parent)
            assert compare(b.parent, a.parent).exit_status == report.exit_status
        except RecordError as error:
            assert name in str(error)
            return 2
    assert terminal.report_text(report).plain
    assert not report.errors or list(github.annotations(report))
    assert not report.findings or html.page(report)
    return report.exit_status


def frames(content):
    found, offset = [], 8
    while offset < len(content):
        end = offset + 8 + int.from_bytes(content[offset : offset + 4], "little")
        found.append(content[offset + 8 : end])
        offset = end
    return found


def framed(bodies):
    return b"instep\1\0" + b"".join(struct.pack("<II", len(body), zlib.crc32(body)) + body for body in bodies)


def test_the_undamaged_records():
    assert (outcome(bytes), outcome(bytes, None), outcome(lambda content: framed(frames(content)))) == (1, 0, 1)


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True))
def test_a_record_cut_anywhere_is_not_equal(share):
    assert outcome(lambda content: content[: int(share * len(content))], None) in (2, 3)


@settings(max_examples=200)
@given(st.integers(0, 2000), st.integers(0, 40), st.binary(max_size=20))
def test_damaged_bytes_never_hide_a_difference(start, length, filling):
    assert outcome(lambda content: content[:start] + filling + content[start + length :]) != 0


@given(st.lists(st.integers(0, 5), max_size=8))
def test_frames_lost_repeated_or_out_of_order_never_hide_a_difference(order):
    assert outcome(lambda content: framed(frames(content)[index] for index in order)) != 0


@settings(max_examples=200)
@given(st.integers(0, 5), st.integers(0, 400), st.binary(min_size=1, max_size=3))
@example(0, 47, b"\x80")  # in a string, which is then no UTF-8
def test_wrong_bytes_under_a_right_checksum_give_no_traceback(index, start, filling):
    def damage(content):
        bodies = frames(content)
        at = start % len(bodies[index])
        bodies[index] = bodies[index][:at] + filling + bodies[index][at + len(filling) :]
        return framed(bodies)

    assert outcome(damage) in (0, 1, 2, 3)


ANYTHING = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()


@settings(max_examples=200)
@given(st.data())
def test_any_value_in_any_field_gives_no_traceback(data):
    def damage(content):
        node = tree = [msgspec.msgpack.decode(body) for body in frames(content)]
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key]):
                node[key] = data.draw(ANYTHING)
                return framed(map(msgspec.msgpack.encode, tree))
            node = node[key]

    assert outcome(damage) in (0, 1, 2, 3)


@given(st.integers(0, 2), st.integers(0, 23), st.integers(1, 30), st.integers(0, 2))
def test_any_change_is_found_however_the_steps_are_chunked(step, position, chunk, guilty):
    with tempfile.TemporaryDirectory() as name:
        a, b = Path(name, "a"), Path(name, "b")
        for rank in range(3):
            change = (step, position) if rank == guilty else (step + 1, 0)
            write(a, entries(rank, 3, repeats=3), f"rank-{rank}")
            write(b, entries(rank, 3, repeats=3, change=change, chunk=chunk), f"rank-{rank}")
        (finding,) = compare(a, b).findings
    assert (finding.step, finding.ranks, finding.locations[0].line) == (step, [guilty], position % len(SITES) + 1)


def test_a_million_events_in_one_step_are_streamed(tmp_path):
    write(tmp_path / "a", entries(steps=1, repeats=125_000))
    write(tmp_path / "b", entries(steps=1, repeats=125_000, change=(0, 900_003)))
    tracemalloc.start()
    try:
        (finding,) = compare(tmp_path / "a", tmp_path / "b").findings
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finding.locations[0].line == 4 and peak < 30 << 20


def test_a_gap_or_a_stump_is_never_a_pass(tmp_path):
    *most, end = entries()
    write(tmp_path / "a", [*most, end])
    write(tmp_path / "b", [*most, events.Gap("the device failed"), end])
    assert "in B, the device failed" in compare(tmp_path / "a", tmp_path / "b").not_checked[0].reason
    write(tmp_path / "a", [], "rank-1")
    assert compare(tmp_path / "a", tmp_path / "a").exit_status == 3


def newer_fingerprints(folder):
    start, *rest = entries()
    write(folder, [msgspec.structs.replace(start, format=events.FORMAT + 1), *rest])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: folder.rmdir(), "does not exist"),
        (lambda folder: (folder / "model.pt").touch(), "holds no record"),
        (lambda folder: (folder / "train.rec").write_bytes(bytes(100)), "is not an instep record"),
        (lambda folder: (folder / "rank-0.rec").write_bytes(b"instep\x09\0" + bytes(9)), "upgrade it"),
        (newer_fingerprints, "upgrade it"),
        (lambda folder: [write(folder, entries(launch=name), name) for name in "xy"], "more than one run"),
    ],
)
def test_what_is_no_record_gets_one_line(tmp_path, capsys, make, words):
    write(tmp_path / "a", entries())
    (tmp_path / "b").mkdir()
    make(tmp_path / "b")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
