"""Accelerate, under the wrapper that the first argument names. The second names a fault to plant."""

import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

wrapper, fault = sys.argv[1:]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, x):
        if fault == "drift":
            self.mean.lerp_(x.mean(0).to(self.mean.dtype), 0.1)
        return x - self.mean.to(x.dtype)


plugins = {}
if wrapper.startswith("zero"):
    plugins["deepspeed_plugin"] = DeepSpeedPlugin(zero_stage=int(wrapper[-1]), gradient_clipping=0.5)
elif wrapper.startswith("fsdp"):
    options = {"use_orig_params": True} if wrapper == "fsdp1" else {"fsdp_version": 2}
    plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(**options)
accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2, **plugins)
if fault != "unrepeatable":
    set_seed(0)
rows = torch.Generator().manual_seed(1)
data = TensorDataset(torch.randn(96, 7, generator=rows), torch.randint(3, (96,), generator=rows))
model = nn.Sequential(Centred(), nn.Linear(7, 13), nn.Tanh(), nn.Dropout(0.1), nn.Linear(13, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
whole = DataLoader(data, batch_size=4, shuffle=True)
model, optimizer, divided = accelerator.prepare(model, optimizer, whole)
if fault != "rng":
    torch.cuda.manual_seed(torch.initial_seed() + accelerator.process_index)
for _ in range(2):
    for x, y in whole if fault == "data" else divided:
        with accelerator.accumulate(model):
            logits = model(x.to(accelerator.device, next(model.parameters()).dtype)).float()
            loss = nn.functional.cross_entropy(logits, y.cuda(), reduction="sum" if fault == "scaling" else "mean")
            if fault == "hang" and accelerator.is_main_process:
                accelerator.gather(loss.detach())
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                clip = nn.utils.clip_grad_norm_ if fault == "clip" else accelerator.clip_grad_norm_
                clip(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
