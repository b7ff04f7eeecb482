"""A tensor that `torch.nn` passes from one module to the next is read once, and no write to it may go unseen."""

import contextlib

import pytest
import torch
from torch import nn

from instep.record import events
from instep.record.in_rank import modules, reading, recorder


def doubled_unseen(tensor):
    tensor.data.mul_(2)
    return tensor


class WritesBetween(nn.Sequential):
    def forward(self, x):
        return doubled_unseen(self[1](doubled_unseen(self[0](doubled_unseen(x)))))


def chain(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Sequential(nn.Identity(), nn.Linear(4, 4)))


def altered(alter):
    alter(middle := nn.Identity())
    return chain(middle)


MODELS = {
    "stock": lambda: chain(nn.Dropout(0.0)),
    "in place": lambda: chain(nn.ReLU(inplace=True), nn.Dropout(0.5, inplace=True)),
    "own forward": lambda: chain(WritesBetween(nn.Identity(), nn.Identity())),
    "hook": lambda: altered(lambda each: each.register_forward_hook(lambda _, __, out: doubled_unseen(out))),
    "pre-hook": lambda: altered(lambda each: each.register_forward_pre_hook(lambda _, args: doubled_unseen(*args))),
    "replaced forward": lambda: altered(lambda each: setattr(each, "forward", doubled_unseen)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "own activation": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, activation=doubled_unseen),
}


def recorded(folder, make, mode):
    torch.manual_seed(0)
    shared = recorder.Recorder(folder, events.RecordPlan("launch", "module"))
    shared.switch(True)
    model = make()
    with modules.ModuleProbe(shared), mode():
        model(torch.randn(3, 2, 4))
    assert shared.on and shared.queue.rows
    return [(shared.queue.sites[site], *rest) for site, *rest in shared.queue.rows]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_the_record_is_that_of_reading_every_tensor(tmp_path, monkeypatch, name, mode):
    reads, digest = [], reading.digest_memory
    monkeypatch.setattr(reading, "digest_memory", lambda *where: reads.append(where) or digest(*where))
    rows, fewer = recorded(tmp_path, MODELS[name], mode), len(reads)
    monkeypatch.setattr(modules.modules, "is_stock", lambda module: False)
    assert rows == recorded(tmp_path, MODELS[name], mode)
    if name in ("stock", "transformer") and mode is contextlib.nullcontext:
        assert fewer < len(reads) - fewer
