"""A loop of one's own, under the wrapper that the first argument names. The second names a fault to plant."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

(wrapper, *options), fault = sys.argv[1].split("+"), sys.argv[2]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, x):
        if fault == "drift":
            self.mean.lerp_(x.mean(0).to(self.mean.dtype), 0.1)
        return x - self.mean.to(x.dtype)


dist.init_process_group("nccl")
rank, device = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(device)
if fault != "unrepeatable":
    torch.manual_seed(0)
rows = torch.Generator().manual_seed(1)
data = TensorDataset(torch.randn(96, 7, generator=rows), torch.randint(3, (96,), generator=rows))
model = nn.Sequential(Centred(), nn.Linear(7, 13), nn.Tanh(), nn.Dropout(0.1), nn.Linear(13, 3)).cuda()
dtype = torch.bfloat16 if "bf16" in options else torch.float16 if "fp16" in options else torch.float32

if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model, device_ids=[device])
elif wrapper == "fsdp2":
    fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=dtype))
elif wrapper == "fsdp1":
    strategy = "HYBRID_SHARD" if "hybrid" in options else "NO_SHARD" if "whole" in options else "FULL_SHARD"
    model = fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        device_mesh=init_device_mesh("cuda", (2, dist.get_world_size() // 2)) if "hybrid" in options else None,
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]) if "nested" in options else None,
        mixed_precision=fsdp.MixedPrecision(param_dtype=dtype) if "bf16" in options else None,
        cpu_offload=fsdp.CPUOffload("offload" in options),
        use_orig_params="orig" in options,
        device_id=device,
    )
if is_zero := wrapper.startswith("zero"):
    import deepspeed

    offload = {"device": "cpu" if "offload" in options else "none", "pin_memory": True}
    config = {
        "train_batch_size": 64,  # for 8 GPUs
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0 if fault == "clip" else 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_max_lr": 0.01}},
        "zero_optimization": {"stage": int(wrapper[-1]), "offload_optimizer": offload},
        "bf16": {"enabled": "bf16" in options},
        "fp16": {"enabled": "fp16" in options},
    }
    groups = [{"params": [each for each in model.parameters() if each.ndim == axes]} for axes in (1, 2)]
    own = torch.optim.AdamW(groups, lr=0.01) if "client" in options else None  # in place of the config's
    model, *_ = deepspeed.initialize(model=model, optimizer=own, model_parameters=groups, config=config)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

torch.manual_seed(torch.initial_seed() + (0 if fault == "rng" else rank))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
for epoch in range(2):
    if fault != "data":
        sampler.set_epoch(epoch)
    for x, y in loader:
        logits = model(x.cuda().to(dtype)).float()
        loss = nn.functional.cross_entropy(logits, y.cuda(), reduction="sum" if fault == "scaling" else "mean")
        if fault == "hang" and rank == 0:
            dist.all_reduce(loss.detach().clone())
        if is_zero:
            model.backward(loss)
            if fault == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            model.step()
        else:
            loss.backward()
            if wrapper == "fsdp1" and fault != "clip":
                model.clip_grad_norm_(0.5)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0 and (fault == "weights" or (fault == "drift" and wrapper == "ddp")):  # DDP broadcasts buffers
            next(model.parameters()).data.mul_(0.9)
