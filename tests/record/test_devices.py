"""The recorder where a GPU differs from a CPU: in the GPU-like mode, and the same on a real GPU."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.recording import SCRIPTS, compare, line_of, record

from instep.instrument import log
from instep.instrument.graph_capture import Captures
from instep.record import events
from instep.record.in_rank import event_queue, reading

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    def folder_of(name, habit, change="1", depth="op"):
        if request.param == "simulated":
            assert record(tmp_path / name, "on_device.py", habit, change, depth=depth, like_gpu=True)[0]
        else:
            job = [sys.executable, SCRIPTS / "on_device.py", habit, change]
            command = [sys.executable, "-m", "instep", "run", "--record", name, "--depth", depth, "--", *job]
            subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
        return tmp_path / name

    return folder_of


def sites_in(folder):
    (path,) = folder.glob(f"*{events.SUFFIX}")
    return [
        site for entry in log.Reader(path, events.LogEntry) if isinstance(entry, events.Events) for site in entry.sites
    ]


def test_recording_never_makes_the_host_wait_and_still_finds_a_change(run):
    a = run("a", "no sync")
    assert compare(a, run("b", "no sync")).exit_status == 0
    assert compare(a, run("c", "no sync", "1.0001")).exit_status == 1


def test_a_captured_backward_is_left_alone_and_the_steps_around_it_are_recorded(run):
    folder = run("a", "captured backward")
    assert "steps 0-2" in compare(folder, folder).examined["unrepeatable"]


def test_a_captured_step_ends_the_record_and_not_the_job(run):
    folder = run("a", "captured step", depth="step")
    assert "the optimizer runs in a CUDA graph" in compare(folder, folder).not_checked[0].reason


def test_a_copy_that_is_in_flight_is_not_read(run, request):
    folder = run("a", "copy")
    (path,) = folder.glob(f"*{events.SUFFIX}")
    chunks = [entry for entry in log.Reader(path, events.LogEntry) if isinstance(entry, events.Events)]
    sites, layouts = sites_in(folder), [layout for chunk in chunks for layout in chunk.layouts]
    ids = [row for chunk in chunks for row in torch.frombuffer(chunk.ids, dtype=torch.int32).view(-1, 2).tolist()]
    copies = {sites[site].place.line: layouts[layout] for site, layout in ids if "copy" in sites[site].name}
    marks = ["copy", "to"] if request.node.get_closest_marker("gpu") else ["copy"]  # a simulated `to` moves afterwards
    assert [copies[line_of("on_device.py", mark)] for mark in marks] == [""] * len(marks)  # nothing read, so no layout


def test_nodes_made_by_recomputation_keep_their_own_lines(run):
    lines = {(site.node, site.place.line) for site in sites_in(run("a", "recomputation")) if site.node}
    for node, mark in (("SinBackward0", "recomputed"), ("CosBackward0", "outside"), ("ErfBackward0", "outside")):
        assert {line for name, line in lines if name == node} == {line_of("on_device.py", mark)}


def test_each_stream_copies_its_own_digests(monkeypatch):
    current = []

    class EventReader:
        def __enter__(self):
            current.append(self)

        def __exit__(self, *error):
            current.pop()

    streams, digests = [EventReader(), EventReader()], []
    monkeypatch.setattr(reading.OnDevice, "exists", False)
    for number in range(4):
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda device, number=number: streams[number % 2])
        digests.append(reading.OnDevice(torch.tensor(number)))
    monkeypatch.setattr(event_queue, "Batch", lambda scalars: (*current, [int(each) for each in scalars]))
    copies = event_queue._copy_to_host([(0, 0, digests[:3], 0, 0, digests[3:])])
    assert [batch for _, batch in copies] == [(streams[0], [0, 2]), (streams[1], [1, 3])]


def test_inductors_warm_up_counts_as_a_capture():
    module, captures = SimpleNamespace(_use_cuda_memory_pool_manager=contextlib.nullcontext), Captures()
    with captures:
        captures._watch_pool(module)
        with pytest.raises(KeyError), module._use_cuda_memory_pool_manager():
            assert captures.any()
            raise KeyError
    assert not captures.any()


@pytest.mark.slow
@pytest.mark.ci
def test_inductor_still_has_that_warm_up():
    from torch._inductor import cudagraph_trees

    assert callable(cudagraph_trees._use_cuda_memory_pool_manager)
