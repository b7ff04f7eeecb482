"""LoRA fine-tuning of a frozen tensor-parallel MLP."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

D_MODEL, D_FF, LORA_R, LORA_ALPHA = 32, 256, 8, 16
SEED = 2024

dist.init_process_group("gloo")
TP_RANK, TP_SIZE = dist.get_rank(), dist.get_world_size()


class SumPartials(torch.autograd.Function):
    @staticmethod
    def forward(ctx, partial):
        partial = partial.clone()
        dist.all_reduce(partial)
        return partial

    @staticmethod
    def backward(ctx, grad):
        return grad


class Adapter(nn.Module):
    def __init__(self, in_features, out_features, generator):
        super().__init__()
        self.lora_a = nn.Parameter(torch.empty(LORA_R, in_features // TP_SIZE))
        self.lora_b = nn.Parameter(torch.zeros(out_features, LORA_R))
        nn.init.xavier_normal_(self.lora_a, generator=generator)

    def forward(self, x):
        return F.linear(SumPartials.apply(F.linear(x, self.lora_a)), self.lora_b) * (LORA_ALPHA / LORA_R)


class TunedMLP(nn.Module):
    def __init__(self, pretrained, generator):
        super().__init__()
        self.register_buffer("fc1", pretrained["fc1"].chunk(TP_SIZE, 0)[TP_RANK].clone())
        self.register_buffer("fc2", pretrained["fc2"].chunk(TP_SIZE, 1)[TP_RANK].clone())
        self.adapter = Adapter(D_FF, D_MODEL, generator)

    def forward(self, x):
        h = F.gelu(F.linear(x, self.fc1))
        return SumPartials.apply(F.linear(h, self.fc2)) + self.adapter(h)


torch.manual_seed(SEED)
pretrained = {"fc1": torch.randn(D_FF, D_MODEL) / D_MODEL**0.5, "fc2": torch.randn(D_MODEL, D_FF) / D_FF**0.5}
inputs = torch.randn(256, D_MODEL)
task_shift = torch.randn(D_MODEL, 4) @ torch.randn(4, D_FF) / 40
targets = F.linear(F.gelu(F.linear(inputs, pretrained["fc1"])), pretrained["fc2"] + task_shift)

model = TunedMLP(pretrained, torch.Generator().manual_seed(SEED + 100 + TP_RANK))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.0)

for epoch in range(4):
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
    for rows in order.split(32):
        loss = F.mse_loss(model(inputs[rows]), targets[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if TP_RANK == 0:
        print("epoch %d  mse %.5f" % (epoch, loss.item()))

dist.destroy_process_group()
