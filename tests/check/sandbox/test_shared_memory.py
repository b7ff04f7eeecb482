"""What people stage in /dev/shm is safe, and what torch, NCCL and Python keep there works. Each test has its own."""

import ctypes
import mmap
import multiprocessing
import os
import subprocess
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
import torch
from support.container import refuse_namespaces
from support.sandboxing import driving, inside, launch, state_of

from instep.check.sandbox import Sandbox

SHM = Path("/dev/shm")
LIBC = ctypes.CDLL(None)
TMPFS_MAGIC = 0x01021994


@pytest.fixture(params=["overlay", "Landlock"])
def method(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["as this user", "unprivileged"])
def drive(request, method, tmp_path):
    def run(test):
        def by_method():
            if method == "Landlock":
                refuse_namespaces()
            with Sandbox() as box:
                assert method in box.method
            test()

        driving(by_method, tmp_path, request.param, memory_at=[SHM])

    return run


def _contents():
    return {path: facts for path, facts in state_of(SHM).items() if path != str(SHM)}


def test_staged_files_are_read_and_never_changed(drive):
    def work():
        assert (SHM / "staged" / "a").read_text() == "old"
        segment = SharedMemory("cache")
        assert bytes(segment.buf) == b"old"
        segment.buf[:] = b"new"
        assert (SHM / "cache").read_text() == "new"
        segment.unlink()
        subprocess.run("echo > /dev/shm/staged/a; echo > /dev/shm/added; rm -rf /dev/shm/*", shell=True, check=True)
        SharedMemory("left", create=True, size=1)
        return os.listdir(SHM)

    def test():
        (SHM / "staged").mkdir()
        for name in "staged/a", "cache":
            (SHM / name).write_text("old")
        before = _contents()
        assert launch(work) == ["left"]
        assert _contents() == before

    drive(test)


def test_workers_tensors_and_semaphores(drive):
    def work(strategy):
        torch.multiprocessing.set_sharing_strategy(strategy)
        context = multiprocessing.get_context("fork")
        shared, done = torch.zeros(1).share_memory_(), context.Semaphore(0)
        context.Process(target=lambda: (shared.add_(1), done.release())).start()
        assert done.acquire(timeout=60) and shared.item() == 1
        named = (_kept := multiprocessing.get_context("spawn").Semaphore(3))._semlock
        assert type(named)._rebuild(0, named.kind, named.maxvalue, named.name)._get_value() == 3
        return [batch.tolist() for batch in torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=2)]

    def test():
        for strategy in "file_descriptor", "file_system":
            assert launch(work, strategy) == [[0, 1], [2, 3]]
        assert not _contents()

    drive(test)


def test_a_segment_made_as_nccl_makes_it_is_shared_and_in_memory(drive):
    def create():
        handle = LIBC.mkstemp(name := ctypes.create_string_buffer(b"/dev/shm/nccl-XXXXXX"))
        os.posix_fallocate(handle, 0, 4096)
        mmap.mmap(handle, 4096)[:2] = b"hi"
        return name.value

    def attach(name):
        handle = LIBC.open(name, os.O_RDWR)
        facts = (ctypes.c_long * 16)()
        assert LIBC.unlink(name) == 0 and LIBC.fstatfs(handle, facts) == 0
        # An overlay has a type of its own, and the size of the file system that holds its writes.
        return mmap.mmap(handle, 4096)[:2], facts[0] == TMPFS_MAGIC or facts[2] != os.statvfs(".").f_blocks

    def test():
        with Sandbox() as box:
            assert inside(box, attach, inside(box, create)) == (b"hi", True)
        assert not _contents()

    drive(test)
