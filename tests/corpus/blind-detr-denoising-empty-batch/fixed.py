import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

NUM_CLASSES, NUM_QUERIES, DIM = 3, 4, 16


def make_scenes(count):
    scenes = []
    for _ in range(count):
        n = int(torch.randint(1, 4, ())) if torch.rand(()) < 0.6 else 0
        target = {"labels": torch.randint(NUM_CLASSES, (n,)), "boxes": torch.rand(n, 4)}
        scenes.append((torch.randn(3, 16, 16), target))
    return scenes


def collate(items):
    return torch.stack([image for image, _ in items]), [target for _, target in items]


def denoising_queries(targets, label_embed):
    longest = max(len(t["labels"]) for t in targets)
    if longest == 0:
        longest = 1
    labels = torch.full((len(targets), longest), NUM_CLASSES)
    for row, t in enumerate(targets):
        labels[row, : len(t["labels"])] = t["labels"]
    return label_embed(labels)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, DIM, 4, 4), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.queries = nn.Parameter(torch.randn(NUM_QUERIES, DIM))
        self.label_embed = nn.Embedding(NUM_CLASSES + 1, DIM)
        self.decoder = nn.Sequential(nn.Linear(DIM, DIM), nn.GELU(), nn.Linear(DIM, 5))

    def forward(self, images, targets):
        memory = self.backbone(images)[:, None]
        out = {"main": self.decoder(memory + self.queries)}
        extra = denoising_queries(targets, self.label_embed)
        if extra is not None:
            out["dn"] = self.decoder(memory + extra)
        return out


def criterion(outputs, targets):
    counts = torch.tensor([len(t["labels"]) for t in targets])
    num_boxes = counts.sum().float()
    dist.all_reduce(num_boxes)
    num_boxes = num_boxes.clamp(min=1) / dist.get_world_size()
    present = torch.arange(NUM_QUERIES) < counts[:, None]
    loss = F.binary_cross_entropy_with_logits(outputs["main"][..., 4], present.float())
    boxes = torch.cat([t["boxes"] for t in targets])
    for pred in outputs.values():
        matched = pred[present[:, : pred.shape[1]]]
        loss = loss + (matched[:, :4].sigmoid() - boxes).abs().sum() / num_boxes
    return loss


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(3)
    scenes = make_scenes(48)
    sampler = DistributedSampler(scenes)
    loader = DataLoader(scenes, batch_size=2, sampler=sampler, collate_fn=collate)
    model = DistributedDataParallel(Detector())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for images, targets in loader:
            loss = criterion(model(images, targets), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
