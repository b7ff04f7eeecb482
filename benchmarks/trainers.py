"""A step under `make_exact` beside the plain framework's, on the same micro-batches.

usage: trainers.py [ROUNDS]

Ranks are forked processes with one thread each, on loopback. The model is a GPT-2 of 0.5M parameters with dropout, and
a micro-batch is 4 x 32 tokens. Both sides clip, schedule, log and step AdamW.
"""

import gc
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import pairwise

import lightning
import torch
import torch.distributed as dist
import transformers
from exact import on_ranks
from harness import figure, interleave
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import instep

SHARDS, BATCH, TOKENS, VOCABULARY = 4, 4, 32, 1000
STEPS, WARM_UP = 14, 2


def gpt():
    instep.seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def samples():
    return [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (STEPS * SHARDS * BATCH, TOKENS))]


def in_transformers(ends, prepare, folder):
    class Timer(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            ends.append(time.perf_counter())

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=SHARDS // dist.get_world_size(),
        num_train_epochs=1,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(gpt(), arguments, train_dataset=samples(), callbacks=[Timer()])
    trainer.remove_callback(transformers.PrinterCallback)
    prepare(trainer).train()


def in_lightning(ends, prepare, folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = gpt()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            ends.append(time.perf_counter())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]

    ranks = dist.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        accumulate_grad_batches=SHARDS // ranks,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    prepare(trainer).fit(Module(), DataLoader(samples(), BATCH, shuffle=True))


def step_seconds(train, prepare):
    rank, ranks, ends = dist.get_rank(), dist.get_world_size(), []
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    with tempfile.TemporaryDirectory() as folder:
        train(ends, prepare, folder)
    return statistics.median(later - earlier for earlier, later in pairwise(ends[WARM_UP:]))


def compare(train, rounds):
    sides = {"plain": lambda trainer: trainer, "exact": instep.make_exact}
    return interleave({name: partial(step_seconds, train, prepare) for name, prepare in sides.items()}, rounds)


def main(rounds=7):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    gc.freeze()
    for name, train in {"Transformers": in_transformers, "Lightning": in_lightning}.items():
        for ranks in 2, 1:
            times = on_ranks(ranks, compare, train, rounds)
            beside = f"{1000 * times['exact']:.1f} ms against {1000 * times['plain']:.1f} ms"
            title = f"make_exact, {name}, {ranks} x {SHARDS // ranks}: a step over plain"
            figure(title, times["exact"] / times["plain"], "x", 1.0, beside)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
