import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.forked_ranks import agreed

from instep import cli, doctor
from instep.check import fake_cuda
from instep.doctor import draws, kernels
from instep.doctor.kernels import KernelSpec
from instep.library.rng_state import RngState

CPU = torch.device("cpu")


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "TABLE", {})
    monkeypatch.delitem(draws._EVERYWHERE, draws.RNN_DROPOUT)


def command(tmp_path, *arguments):
    status = cli.main(["doctor", "--device", "cpu", "--json", str(tmp_path / "report.json"), *arguments])
    return status, json.loads((tmp_path / "report.json").read_text())


def test_this_installation_is_sound_and_every_operation_runs(tmp_path):
    """In a process of its own, since threads that ran here would hang the ranks that other tests fork."""
    arguments = [sys.executable, "-m", "instep", "doctor", "--device", "cpu", "--json", tmp_path / "report.json"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 0 and not report["not_checked"], done
    assert {finding["severity"] for finding in report["findings"]} == {"note"}
    total = len(draws.table(CPU))
    assert f"reproduce {total} of {total} random operations" in done.stdout and "sum of a tensor" in done.stdout


def plant(monkeypatch, seeded_by=None):
    """Out-of-place dropout draws from a generator of its own, as CUDA's fused kernel once did."""
    hidden, stock_dropout, stock_seed = torch.Generator(), F.dropout, torch.manual_seed

    def dropout(x, p=0.5, training=True, inplace=False):
        return stock_dropout(x, p, training, True) if inplace else x * (torch.rand(x.shape, generator=hidden) > p)

    def manual_seed(value):
        if seeded_by:
            hidden.manual_seed(seeded_by(value))
        return stock_seed(value)

    monkeypatch.setattr(F, "dropout", dropout)
    monkeypatch.setattr(torch, "manual_seed", manual_seed)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("seeded_by", "slug", "words"),
    [
        (None, "seeding-broken", "different values after the same seed"),
        (lambda value: 0, "seeding-broken", "the same values after a different seed"),
        (lambda value: value, "restoring-broken", "different values after a saved state is restored"),
    ],
)
def test_a_planted_generator_is_named(seeded_by, slug, words, monkeypatch, tmp_path):
    plant(monkeypatch, seeded_by)
    status, report = command(tmp_path)
    (finding,) = report["findings"]
    assert (status, finding["slug"], finding["severity"], report["passed"]) == (1, slug, "error", [])
    assert finding["message"].startswith("on cpu") and all(words in detail for detail in finding["details"])
    named = [detail.partition(" gives")[0] for detail in finding["details"]]
    assert named == ["dropout", "half-precision dropout", "strided dropout"]


@pytest.mark.usefixtures("no_kernels")
def test_on_gpus_only_the_devices_with_the_fault_are_named():
    def work():
        fake_cuda.install(fake_cuda.DeviceSettings(3, "cpu"))
        sound = doctor.examine(doctor.devices())
        torch.cuda.manual_seed_all = torch.cuda.manual_seed  # reaches the current device alone
        return sound.errors, [finding.message for finding in doctor.examine(doctor.devices()).errors]

    errors, (message,) = agreed(1, work, join=False)
    assert not errors and message.startswith("on cuda:1, cuda:2, seeding does not control `dropout`")


def test_planted_kernels_are_notes(monkeypatch, tmp_path):
    def racing(x):
        return x if torch.are_deterministic_algorithms_enabled() else x + 1e-3 * torch.rand(())

    def refused(x):
        if torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("does not have a deterministic implementation")
        return racing(x)

    functions = {
        "steady": lambda x: x * 2,
        "racing": racing,
        "refused": refused,
        "by batch": lambda x: x * (1 + 1e-6 * len(x)),
        "by threads": lambda x: x * (1 + 1e-6 * torch.get_num_threads()),
        "absent": lambda x: x.no_such_kernel(),
    }
    monkeypatch.setattr(kernels, "TABLE", {name: KernelSpec(function, (4,)) for name, function in functions.items()})
    monkeypatch.setattr(draws, "table", lambda device: {})

    def settings():
        return torch.get_num_threads(), torch.get_deterministic_debug_mode(), RngState.capture().cpu.tolist()

    before = settings()
    status, report = command(tmp_path)
    details = {finding["slug"]: finding["details"] for finding in report["findings"]}
    assert {slug: [line.partition(":")[0] for line in lines] for slug, lines in details.items()} == {
        "kernel-varies": ["racing", "refused"],
        "batch-size-rounding": ["by batch"],
        "thread-count-rounding": ["by threads"],
    }
    assert [line.split("mode ")[1] for line in details["kernel-varies"]] == ["fixes it", "raises an error for it"]
    assert status == 0 and "`absent` on cpu raised AttributeError" in report["not_checked"][0]["reason"]
    assert settings() == before


def test_a_device_that_runs_nothing_is_not_checked(monkeypatch, capsys):
    def broken(operation, device):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(draws, "judge", broken)
    monkeypatch.setattr(kernels, "judge", broken)
    assert cli.main(["doctor", "--device", "cpu"]) == 3
    assert "not checked: unrepeatable" in capsys.readouterr().out


def test_an_unknown_device_is_wrong_usage(capsys):
    assert cli.main(["doctor", "--device", "cuda:99"]) == 2
    assert "there is no device 'cuda:99'; torch sees cpu" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_gpus_are_sound():
    done = subprocess.run(
        [sys.executable, "-m", "instep", "doctor", "--device", "cuda"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "cuda:0 (" in done.stdout, done
