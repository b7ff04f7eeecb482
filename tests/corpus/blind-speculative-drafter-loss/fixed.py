"""Train a draft model for speculative decoding on the hidden states of a frozen target."""
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, WIDTH, GLOBAL_BATCH = 32, 16, 8


class Drafter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.fuse = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.SiLU(), nn.Linear(32, WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, hidden):
        state = self.fuse(torch.cat([self.embed(tokens), hidden], -1))
        return state, self.head(state)


class DrafterTrainer:
    def __init__(self, device):
        self.device = device
        self.model = nn.parallel.DistributedDataParallel(Drafter().to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)

    def training_step(self, batch):
        tokens, hidden, mask = (t.to(self.device) for t in batch)
        state, logits = self.model(tokens[:, :-1], hidden[:, :-1])
        mask = mask[:, 1:]
        feature_sum = (F.smooth_l1_loss(state, hidden[:, 1:], reduction="none").mean(-1) * mask).sum()
        token_sum = (F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none") * mask).sum()
        totals = torch.stack([feature_sum, token_sum, mask.sum()]).detach()
        dist.all_reduce(totals)
        if totals[2] == 0:
            return None
        loss = (feature_sum + 0.1 * token_sum) * dist.get_world_size() / totals[2]
        self.optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return {"feature": (totals[0] / totals[2]).item(), "token": (totals[1] / totals[2]).item(), "grad_norm": norm.item()}


def main():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    torch.manual_seed(4)
    tokens = torch.randint(0, VOCAB, (64, 14))
    hidden = torch.randn(VOCAB, WIDTH)[tokens].cumsum(1).tanh()
    mask = (torch.arange(14) >= torch.randint(2, 11, (64, 1))).float()
    dataset = TensorDataset(tokens, hidden, mask)
    sampler = DistributedSampler(dataset, seed=4)
    loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)
    trainer = DrafterTrainer(device)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            metrics = trainer.training_step(batch)
        if dist.get_rank() == 0:
            print(epoch, metrics)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
