import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info


class RandAugmentSlice:
    def __init__(self, seed):
        self.set_random_state(seed)

    def set_random_state(self, seed):
        self.R = np.random.RandomState(seed)

    def __call__(self, item):
        turns = self.R.randint(4)
        gain = self.R.uniform(0.7, 1.3)
        return {
            "image": (np.rot90(item["image"], turns, axes=(1, 2)) * gain).astype(np.float32, order="C"),
            "label": np.rot90(item["label"], turns, axes=(1, 2)).copy(),
        }


class Slices(Dataset):
    def __init__(self, count, transform):
        scanner = np.random.default_rng(11)
        self.images = scanner.normal(size=(count, 1, 12, 12)).astype(np.float32)
        self.labels = (self.images > 0.8).astype(np.float32)
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        return self.transform({"image": self.images[i], "label": self.labels[i]})


def init_worker(worker_id):
    info = get_worker_info()
    np.random.seed(info.seed % 2**32)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    np.random.seed(rank)

    train_ds = Slices(64, RandAugmentSlice(seed=500 + rank))
    sampler = DistributedSampler(train_ds)
    loader = DataLoader(train_ds, batch_size=4, sampler=sampler, num_workers=2, worker_init_fn=init_worker)
    net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.PReLU(), nn.Conv2d(8, 1, 1))
    net = nn.parallel.DistributedDataParallel(net)
    loss_function = nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        epoch_loss = 0.0
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_function(net(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            epoch_loss += loss.item()
        if rank == 0:
            print(f"epoch {epoch + 1} average loss: {epoch_loss / len(loader):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
