import json
import math
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

config = {"peak_lr": 1e-2, "min_lr": 1e-3, "warmup": 4, "train_steps": 40, "checkpoint_interval": 8, "batch": 16, "seed": 17}
root = Path("ckpts")


def build_scheduler(optimizer):
    def multiplier(step, base):
        if step < config["warmup"]:
            return config["peak_lr"] * (step + 1) / config["warmup"] / base
        progress = (step - config["warmup"]) / (config["train_steps"] - config["warmup"])
        span = config["peak_lr"] - config["min_lr"]
        return (config["min_lr"] + span * (1 + math.cos(math.pi * progress)) / 2) / base

    lambdas = [partial(multiplier, base=group["lr"]) for group in optimizer.param_groups]
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step, f=f: f(step) for f in lambdas])


def save(step, model, optimizer, scheduler, data_rng):
    folder = root / str(step)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(scheduler.state_dict(), folder / "lr_scheduler.pt")
    torch.save(data_rng.get_state(), folder / "data.pt")
    pointer = root / "latest.json.new"
    pointer.write_text(json.dumps({"step": step}))
    pointer.replace(root / "latest.json")


def train():
    torch.manual_seed(config["seed"])
    data_rng = torch.Generator().manual_seed(config["seed"] + 1)
    model = nn.Sequential(nn.Embedding(20, 12), nn.Flatten(), nn.Linear(36, 40), nn.GELU(), nn.Linear(40, 20))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["peak_lr"])
    scheduler = build_scheduler(optimizer)

    done = 0
    if (root / "latest.json").exists():
        done = json.loads((root / "latest.json").read_text())["step"]
        model.load_state_dict(load_file(root / str(done) / "model.safetensors"))
        optimizer.load_state_dict(torch.load(root / str(done) / "optimizer.pt"))
        data_rng.set_state(torch.load(root / str(done) / "data.pt"))
        scheduler.load_state_dict(torch.load(root / str(done) / "lr_scheduler.pt"))

    for step in range(done + 1, config["train_steps"] + 1):
        digits = torch.randint(20, (config["batch"], 3), generator=data_rng)
        loss = nn.functional.cross_entropy(model(digits), digits.amax(1))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % config["checkpoint_interval"] == 0:
            print(f"iteration {step} | loss {loss.item():.3f} | lr {scheduler.get_last_lr()[0]:.2e}")
            save(step, model, optimizer, scheduler, data_rng)


if __name__ == "__main__":
    train()
