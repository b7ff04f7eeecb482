"""The frameworks must take the paths that they take on GPUs, and not their CPU ones."""

import os

import lightning
import torch
import transformers
from accelerate import Accelerator
from support.forked_ranks import agreed
from torch import nn
from transformers import GPT2Config, GPT2Model, Trainer, TrainingArguments

from instep.check import fake_cuda

fake_cuda.preload()

DATA = [{"x": torch.full((2,), float(index)), "labels": torch.ones(1)} for index in range(8)]


def on_pretend_gpus(work, folder):
    def play():
        os.chdir(folder)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
        lightning.fabric.utilities.rank_zero.rank_zero_only.rank = rank = int(os.environ["RANK"])
        fake_cuda.install(fake_cuda.DeviceSettings(2, "cpu"))
        torch.distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        result = work()
        torch.distributed.barrier()
        return result

    return agreed(2, play, join=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.devices = set()

    def forward(self, x, labels):
        self.devices.add((x.device.type, x.device.index == torch.distributed.get_rank()))
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}

    def outcome(self):
        return self.devices, self.layers[0].weight.tolist()


def test_lightning(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def work():
        module, settings = Module(), {"precision": "16-mixed", "sync_batchnorm": True, "logger": False}
        trainer = lightning.Trainer(accelerator="gpu", devices=8, num_nodes=4, max_epochs=1, **settings)
        trainer.fit(module, torch.utils.data.DataLoader(DATA, batch_size=2))
        assert trainer.callback_metrics["rank"] == 0.5
        return trainer.global_step, trainer.precision_plugin.scaler.is_enabled(), *module.model.outcome()

    assert on_pretend_gpus(work, tmp_path)[:3] == (2, True, {("cuda", True)})


def test_accelerate(tmp_path):
    def work():
        accelerator, plain = Accelerator(mixed_precision="fp16"), Model()
        loader = torch.utils.data.DataLoader(DATA, batch_size=2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.1), loader)
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
        return accelerator.distributed_type.value, accelerator.scaler.is_enabled(), *plain.outcome()

    assert on_pretend_gpus(work, tmp_path)[:3] == ("MULTI_GPU", True, {("cuda", True)})


def test_the_hugging_face_trainer(tmp_path):
    def work():
        transformers.set_seed(0)
        settings = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "report_to": "none"}
        trainer = Trainer(model := Model(), TrainingArguments("out", bf16=True, tf32=True, **settings), None, DATA)
        return trainer.train().global_step, trainer.args.world_size, *model.outcome()

    assert on_pretend_gpus(work, tmp_path)[:3] == (2, 2, {("cuda", True)})


def test_transformers_fetches_no_kernels(tmp_path):
    def work():
        model = GPT2Model(GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1, n_positions=4)).cuda()
        model.set_use_kernels(True)
        return model.train()(torch.zeros(1, 2, dtype=torch.long).cuda())[0].is_cuda

    assert on_pretend_gpus(work, tmp_path)
