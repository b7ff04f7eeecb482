import torch as th
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


class Graph:
    def __init__(self, nodes=400, degree=8, width=12, classes=4):
        self.neighbours = th.randint(nodes, (nodes, degree))
        self.feat = th.randn(nodes, width)
        self.label = (self.feat[:, :classes] + self.feat[self.neighbours].mean(1)[:, :classes]).argmax(1)
        self.train_nid = th.randperm(nodes)[:257]

    def sample_block(self, seeds, fanout):
        picks = th.randint(self.neighbours.shape[1], (len(seeds), fanout))
        return self.feat[seeds], self.feat[self.neighbours[seeds].gather(1, picks)]


class SAGE(nn.Module):
    def __init__(self, width, hidden, classes):
        super().__init__()
        self.fc_self = nn.Linear(width, hidden)
        self.fc_neigh = nn.Linear(width, hidden, bias=False)
        self.dropout = nn.Dropout(0.2)
        self.out = nn.Linear(hidden, classes)

    def forward(self, dst, src):
        return self.out(self.dropout(F.relu(self.fc_self(dst) + self.fc_neigh(src.mean(1)))))


def run(proc_id, n_procs, g, epochs=3, batch_size=32):
    sampler = DistributedSampler(g.train_nid, n_procs, proc_id)
    dataloader = DataLoader(g.train_nid, batch_size=batch_size, sampler=sampler)
    model = DistributedDataParallel(SAGE(12, 32, 4))
    opt = th.optim.Adam(model.parameters(), lr=3e-3)
    th.manual_seed(100 + proc_id)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for seeds in dataloader:
            loss = F.cross_entropy(model(*g.sample_block(seeds, fanout=4)), g.label[seeds])
            opt.zero_grad()
            loss.backward()
            opt.step()
        dist.barrier()
        if proc_id == 0:
            print("Epoch {:03d} | Loss {:.4f}".format(epoch, loss.item()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    th.manual_seed(0)
    run(dist.get_rank(), dist.get_world_size(), Graph())
    dist.destroy_process_group()
