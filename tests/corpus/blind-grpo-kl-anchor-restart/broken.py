"""GRPO with a KL penalty against a reference policy."""
import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCAB, GROUP = 12, 4


class PolicyWorker:
    def __init__(self, args):
        self.args = args
        self.policy = nn.Sequential(nn.Embedding(VOCAB, 16), nn.Tanh(), nn.Linear(16, VOCAB))
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), lr=0.02)
        self.step = 0
        if args.resume:
            self.load(args.resume)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.model = nn.parallel.DistributedDataParallel(self.policy)

    def load(self, path):
        state = torch.load(path, map_location="cpu")
        self.policy.load_state_dict(state["policy"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]

    def save(self):
        if dist.get_rank() == 0:
            os.makedirs(self.args.output, exist_ok=True)
            path = os.path.join(self.args.output, f"step_{self.step:05d}.pt")
            torch.save({"policy": self.policy.state_dict(), "optimizer": self.optimizer.state_dict(), "step": self.step}, path + ".tmp")
            os.replace(path + ".tmp", path)
        dist.barrier()

    def train(self, prompts):
        prompts = prompts.repeat_interleave(GROUP, 0)
        generator = torch.Generator().manual_seed(self.args.seed + 1 + 1024 * self.step + dist.get_rank())
        logps = self.model(prompts).log_softmax(-1)
        with torch.no_grad():
            ref_logps = self.reference(prompts).log_softmax(-1)
            actions = torch.multinomial(logps.exp().flatten(0, 1), 1, generator=generator).view(prompts.shape)
        rewards = (actions == (prompts * 5) % VOCAB).float().mean(1).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        kl = (logps.exp() * (logps - ref_logps)).sum(-1).mean()
        loss = -(advantages * logps.gather(-1, actions[..., None]).squeeze(-1)).mean() + self.args.kl_penalty * kl
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        return kl.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    parser.add_argument("--output", default="results")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-period", type=int, default=10)
    parser.add_argument("--kl-penalty", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(args.seed)
    prompts = torch.randint(0, VOCAB, (64, 8))
    worker = PolicyWorker(args)
    sampler = DistributedSampler(prompts, seed=args.seed)
    loader = DataLoader(prompts, batch_size=4, sampler=sampler)
    first_epoch, done = divmod(worker.step, len(loader))
    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        for i, batch in enumerate(loader):
            if epoch == first_epoch and i < done:
                continue
            kl = worker.train(batch)
            if dist.get_rank() == 0 and worker.step % 5 == 1:
                print(f"step {worker.step} kl {kl:.5f}")
            if worker.step % args.save_period == 0:
                worker.save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
