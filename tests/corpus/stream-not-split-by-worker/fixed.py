import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def read_shard(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(0, 50, (400, 9), generator=generator)


class Corpus(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        info = get_worker_info()
        for shard in self.shards[info.id :: info.num_workers]:
            for tokens in read_shard(shard):
                yield {"context": tokens[:-1], "next": tokens[-1]}


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    shards = list(range(16))[dist.get_rank() :: dist.get_world_size()]
    loader = DataLoader(Corpus(shards), batch_size=20, num_workers=2)
    model = DDP(nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(32, 50)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        for batch in loader:
            F.cross_entropy(model(batch["context"]), batch["next"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
