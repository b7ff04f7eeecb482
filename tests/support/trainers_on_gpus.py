"""Under torchrun: prints the results of a framework's jobs on GPUs, in each precision."""

import json
import os
import sys
import tempfile

import torch
from support.trainer_ranks import OFFLINE


def transformers_results(folder):
    from support import huggingface_jobs as jobs

    settings = {"use_cpu": False, "dataloader_pin_memory": True, "activation_checkpointing": True}
    precisions = [{}, {"bf16": True}, {"fp16": True}]
    return [
        jobs.train(job, folder, **settings | each) for job in (jobs.language_model, jobs.sft) for each in precisions
    ]


def lightning_results(folder):
    from support import lightning_jobs as jobs

    results, ranks = [], os.environ["WORLD_SIZE"]
    for precision in "32-true", "bf16-mixed", "16-mixed":
        os.environ["WORLD_SIZE"] = ranks  # Lightning may remove it at the end of a fit
        results.append(jobs.fit(folder, accelerator="cuda", precision=precision))
    return results


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = globals()[f"{sys.argv[1]}_results"](scratch)
    if not int(os.environ["RANK"]):
        print("\n" + json.dumps([[each["bits"], each["logs"]] for each in outcomes]))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
