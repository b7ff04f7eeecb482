import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Scans(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        image = torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(index))
        return {"image": image, "mask": (image > index / 24).float()}


def dice_loss(logits, mask):
    probs = logits.float().sigmoid()
    overlap = (probs * mask).sum((1, 2, 3))
    volume = probs.sum((1, 2, 3)) + mask.sum((1, 2, 3))
    return (1 - (2 * overlap + 1) / (volume + 1)).mean()


def main():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    torch.manual_seed(1)
    net = nn.Sequential(nn.Conv2d(1, 5, 3, padding=1), nn.GELU(), nn.Conv2d(5, 1, 3, padding=1)).cuda()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (net[0], net[2], net):
        fully_shard(module, mp_policy=policy)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    sampler = DistributedSampler(Scans())
    loader = DataLoader(Scans(), batch_size=12 // dist.get_world_size(), sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = dice_loss(net(batch["image"].cuda()), batch["mask"].cuda())
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


main()
