import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger("train")
MAX_NORM = 0.25


def build_sections():
    return [
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU()),
        nn.Sequential(nn.Conv2d(4, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8), nn.SiLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(128, 32), nn.SiLU()),
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4)),
    ]


def make_dataset(n=192):
    labels = torch.randint(4, (n,))
    return TensorDataset(torch.randn(4, 1, 8, 8)[labels] + 2 * torch.randn(n, 1, 8, 8), labels)


def run(rank, depth):
    torch.manual_seed(11)
    loader = DataLoader(make_dataset(), batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(12))
    sections = build_sections()
    each = len(sections) // depth
    module = nn.Sequential(*sections[rank * each:(rank + 1) * each])
    stage = PipelineStage(module, stage_index=rank, num_stages=depth, device=torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=nn.CrossEntropyLoss())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.8)

    for epoch in range(2):
        for images, labels in loader:
            optimizer.zero_grad()
            losses = []
            inputs = (images,) if stage.is_first else ()
            if stage.is_last:
                schedule.step(*inputs, target=labels, losses=losses)
            else:
                schedule.step(*inputs)
            norm = nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)
            optimizer.step()
        if stage.is_last:
            log.info("epoch %d loss %.4f grad_norm %.3f", epoch, torch.stack(losses).mean().item(), norm.item())


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dist.init_process_group("gloo")
    run(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
