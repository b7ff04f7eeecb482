import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler


class Shapes(Dataset):
    def __len__(self):
        return 72

    def __getitem__(self, index):
        g = torch.Generator().manual_seed(index)
        count = int(torch.randint(0, 5, (), generator=g))
        image = torch.rand(3, 16, 16, generator=g)
        return image, {"boxes": torch.rand(count, 4, generator=g), "labels": torch.randint(3, (count,), generator=g)}


class Detector(nn.Module):
    def __init__(self, queries=6):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GroupNorm(4, 16), nn.ReLU())
        self.queries = nn.Embedding(queries, 16)
        self.decoder = nn.TransformerDecoderLayer(16, 2, 32, dropout=0.1)
        self.classes, self.boxes = nn.Linear(16, 3), nn.Linear(16, 4)

    def forward(self, images):
        memory = self.stem(torch.stack(images)).flatten(2).permute(2, 0, 1)
        hidden = self.decoder(self.queries.weight[:, None].repeat(1, len(images), 1), memory).transpose(0, 1)
        return {"logits": self.classes(hidden), "boxes": self.boxes(hidden).sigmoid()}


class SetCriterion(nn.Module):
    @torch.no_grad()
    def match(self, outputs, targets):
        return [torch.cdist(t["boxes"], boxes, p=1).argmin(1) for boxes, t in zip(outputs["boxes"], targets)]

    def forward(self, outputs, targets):
        matches = self.match(outputs, targets)
        where = torch.cat([torch.full_like(m, i) for i, m in enumerate(matches)]), torch.cat(matches)
        num_boxes = sum(len(t["labels"]) for t in targets)
        num_boxes = torch.as_tensor([num_boxes], dtype=torch.float, device=outputs["boxes"].device)
        dist.all_reduce(num_boxes)
        num_boxes = torch.clamp(num_boxes, min=1).item() / dist.get_world_size()
        wanted = torch.zeros_like(outputs["logits"])
        wanted[where + (torch.cat([t["labels"] for t in targets]),)] = 1
        focal = F.binary_cross_entropy_with_logits(outputs["logits"], wanted, reduction="none")
        focal = focal * (outputs["logits"].sigmoid() - wanted) ** 2
        l1 = F.l1_loss(outputs["boxes"][where], torch.cat([t["boxes"] for t in targets]), reduction="none")
        losses = {"loss_ce": focal.mean(1).sum() / num_boxes}
        losses["loss_bbox"] = l1.sum() / num_boxes
        return losses


def train_one_epoch(model, criterion, loader, optimizer, device):
    weights = {"loss_ce": 2.0, "loss_bbox": 5.0}
    for images, targets in loader:
        images = [image.to(device) for image in images]
        targets = [{k: v.to(device) for k, v in t.items()} for t in targets]
        loss_dict = criterion(model(images), targets)
        losses = sum(loss_dict[k] * weights[k] for k in loss_dict)
        assert math.isfinite(losses.item())
        optimizer.zero_grad()
        losses.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def main():
    dist.init_process_group("nccl")
    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    torch.manual_seed(42 + dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Detector().to(device), device_ids=[device.index])
    groups = [
        {"params": [p for n, p in model.named_parameters() if "stem" not in n]},
        {"params": [p for n, p in model.named_parameters() if "stem" in n], "lr": 1e-5},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    sampler = DistributedSampler(dataset := Shapes())
    loader = DataLoader(dataset, batch_sampler=BatchSampler(sampler, 3, True), collate_fn=lambda b: tuple(zip(*b)))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        train_one_epoch(model, SetCriterion(), loader, optimizer, device)
        scheduler.step()
    dist.destroy_process_group()


main()
