"""What a launch starts from, and when it ends."""

import os
import threading
from pathlib import Path
from unittest import mock

import pytest
from support.checking import Asker

from instep.check import events
from instep.check.launch import environments
from instep.check.launch import supervisor as launches
from instep.check.launch.plan import Variation
from instep.check.launch.scratch import Scratch
from instep.instrument.log import Writer

pytestmark = pytest.mark.ci

FIXED = (Path(__file__).parents[1] / "corpus" / "missing-set-epoch" / "fixed.py").read_text()


@pytest.fixture
def in_a_slurm_job(monkeypatch):
    job = {"SLURM_PROCID": "5", "SLURM_NTASKS": "16", "SLURM_NODEID": "1", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "x"}
    for name, value in (job | {"OMPI_COMM_WORLD_RANK": "5", "NCCL_COMM_ID": "node.invalid:1"}).items():
        monkeypatch.setenv(name, value)


def test_a_clusters_variables_describe_the_checks_ranks(in_a_slurm_job):
    names = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "SLURM_NTASKS", "SLURM_NODEID", "SLURM_JOB_ID"
    ranks = environments.for_ranks(2, [])
    assert ["".join(each[name] for name in names) for each in ranks] == ["000207", "111207"]
    assert not {"NCCL_COMM_ID", "PMI_RANK"} & ranks[0].keys()


@pytest.mark.slow
def test_lightning_starts_its_own_ranks_in_a_slurm_job(in_a_slurm_job):
    slurm = pytest.importorskip("lightning.fabric.plugins.environments").SLURMEnvironment
    assert slurm.detect()
    with mock.patch.dict(os.environ, environments.for_one_process([]), clear=True):
        assert not slurm.detect() and os.environ["SLURM_PROCID"] == "0"


def test_a_builds_lock_is_removed_only_when_no_launch_could_hold_it():
    scratch = Scratch()
    with scratch.compiled_caches() as caches:
        (lock := Path(caches["TORCH_EXTENSIONS_DIR"], "kernel", "lock")).parent.mkdir(parents=True)
        lock.touch()
        with scratch.compiled_caches():
            assert lock.exists()
    with scratch.compiled_caches():
        assert not lock.exists()
    scratch.close()


@pytest.mark.parametrize(("is_stopped", "ending"), [(True, "stopped"), (False, None)])
def test_a_rank_that_spins_after_another_was_stopped(tmp_path, monkeypatch, is_stopped, ending):
    record = Writer(tmp_path / f"{os.getpid()}-1{events.SUFFIX}")
    record.write(events.Stopped("time") if is_stopped else events.Joined(0, 2))
    clock = mock.Mock(monotonic=mock.Mock(return_value=0.0))
    monkeypatch.setattr(launches, "time", clock)
    monkeypatch.setattr(launches.Supervisor, "_is_idle", lambda self: False)
    forks = [mock.Mock(poll=lambda: None)] * 2
    supervisor = launches.Supervisor(launches.Launch(tmp_path, Variation()), forks, threading.Event(), lambda: False)
    assert supervisor._ending() is None
    clock.monotonic.return_value = 60.0
    assert supervisor._ending() == ending


@pytest.mark.slow
def test_an_import_that_starts_cuda_is_left_to_the_ranks():
    asker = Asker("import colorsys", "import torch, wave; torch.cuda._initialized = True")
    try:
        script = f"import sys\nassert 'colorsys' in sys.modules and 'wave' not in sys.modules\n{FIXED}"
        assert asker(script, skip=["unrepeatable", "scaling"]).exit_status == 0
    finally:
        asker.close()
