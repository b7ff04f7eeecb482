import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class InfiniteSampler(torch.utils.data.Sampler):
    def __init__(self, dataset, rank, num_replicas, seed):
        self.dataset, self.rank, self.num_replicas, self.seed = dataset, rank, num_replicas, seed

    def __iter__(self):
        order, rnd = np.arange(len(self.dataset)), np.random.RandomState(self.seed)
        rnd.shuffle(order)
        idx = 0
        while True:
            i = idx % order.size
            if idx % self.num_replicas == self.rank:
                yield order[i]
            j = (i - rnd.randint(order.size // 2)) % order.size
            order[i], order[j] = order[j], order[i]
            idx += 1


def training_loop(rank, c):
    device, batch_gpu = torch.device("cuda", rank), c.batch // c.num_gpus
    torch.manual_seed(c.seed * c.num_gpus + rank)
    training_set = np.random.RandomState(1).randn(3000, 6).astype(np.float32)
    sampler = InfiniteSampler(training_set, rank, c.num_gpus, c.seed)
    iterator = iter(torch.utils.data.DataLoader(training_set, sampler=sampler, batch_size=batch_gpu))
    G = nn.Sequential(nn.Linear(4, 24), nn.LeakyReLU(0.2), nn.Linear(24, 6)).requires_grad_(False).to(device)
    D = nn.Sequential(nn.Linear(6, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1)).requires_grad_(False).to(device)
    for param in (*G.parameters(), *D.parameters()):
        torch.distributed.broadcast(param, src=0)
    phases = [(name, net, torch.optim.Adam(net.parameters(), 2e-3)) for name, net in (("G", G), ("D", D))]

    cur_nimg = 0
    while True:
        real = next(iterator).to(device)
        all_gen_z = torch.randn([len(phases) * batch_gpu, 4], device=device).split(batch_gpu)
        for (name, module, opt), z in zip(phases, all_gen_z, strict=True):
            opt.zero_grad(set_to_none=True)
            module.requires_grad_(True)
            logits = D(G(z))
            loss = F.softplus(-logits) if name == "G" else F.softplus(logits) + F.softplus(-D(real))
            loss.mean().backward()
            module.requires_grad_(False)
            for param in module.parameters():
                torch.distributed.all_reduce(param.grad)
                param.grad /= c.num_gpus
            opt.step()
        cur_nimg += c.batch
        if cur_nimg >= c.kimg * 1000:
            break
