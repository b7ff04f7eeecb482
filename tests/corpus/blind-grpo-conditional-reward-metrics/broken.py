"""GRPO on a toy arithmetic task, with reward functions that can log their own metrics."""
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

VOCAB, GROUP, ANSWER_TAG = 16, 4, 15


def correctness_reward(prompts, completions, log_metric):
    hits = (completions[:, -1] == prompts.sum(1) % VOCAB).float()
    log_metric("correct", hits.mean().item())
    return hits


def format_reward(prompts, completions, log_metric):
    tagged = completions[:, 0] == ANSWER_TAG
    if tagged.any():
        log_metric("tagged_answer_mean", completions[tagged, -1].float().mean().item())
    return 0.2 * tagged.float()


class GroupTrainer:
    def __init__(self, policy, reward_funcs):
        self.policy = DistributedDataParallel(policy)
        self.optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
        self.reward_funcs = reward_funcs
        self.pending = defaultdict(list)
        self.history = defaultdict(list)

    def log_metric(self, name, value):
        self.pending[name].append(value)

    def flush_metrics(self):
        for name in sorted(self.pending):
            values = self.pending[name]
            totals = torch.tensor([sum(values), len(values)], dtype=torch.float32)
            parts = [torch.zeros_like(totals) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, totals)
            total, count = torch.stack(parts).sum(0).tolist()
            self.history[name].append(total / count)
        self.pending.clear()

    def step(self, prompts):
        prompts = prompts.repeat_interleave(GROUP, 0)
        with torch.no_grad():
            probs = self.policy.module(prompts).softmax(-1)
            completions = torch.multinomial(probs.flatten(0, 1), 1).view(len(prompts), -1)
        rewards = sum(f(prompts, completions, self.log_metric) for f in self.reward_funcs).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        self.flush_metrics()
        logps = self.policy(prompts).log_softmax(-1).gather(-1, completions[..., None]).squeeze(-1)
        self.optimizer.zero_grad()
        (-advantages * logps).mean().backward()
        self.optimizer.step()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(3)
    prompts = torch.randint(0, VOCAB, (96, 5))
    policy = nn.Sequential(nn.Embedding(VOCAB, 8), nn.Flatten(), nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 3 * VOCAB), nn.Unflatten(1, (3, VOCAB)))
    trainer = GroupTrainer(policy, [correctness_reward, format_reward])
    torch.manual_seed(100 + dist.get_rank())
    sampler = DistributedSampler(prompts, seed=3)
    loader = DataLoader(prompts, batch_size=6, sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            trainer.step(batch)
        if dist.get_rank() == 0:
            print(epoch, {name: round(values[-1], 3) for name, values in trainer.history.items()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
