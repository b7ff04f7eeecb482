"""GRPO in which the generations for one prompt are spread over the devices."""
import argparse
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def set_seed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Policy(nn.Module):
    def __init__(self, vocab=20, width=24):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])

    @torch.no_grad()
    def generate(self, tokens, new_tokens):
        for _ in range(new_tokens):
            probs = self(tokens)[:, -1].softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(probs, 1)], 1)
        return tokens


def group_advantages(rewards, generations):
    parts = [torch.empty_like(rewards) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rewards)
    groups = torch.stack(parts, 1).view(-1, generations)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    return advantages.flatten()[dist.get_rank() :: dist.get_world_size()], groups.mean()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--num-generations", type=int, default=4)
    parser.add_argument("--prompts-per-step", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=5)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    set_seed(args.seed)
    dataset = torch.randint(0, 20, (64, 6))
    policy = Policy()
    model = nn.parallel.DistributedDataParallel(policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    set_seed(args.seed + 1 + rank)
    for step, start in enumerate(range(0, len(dataset), args.prompts_per_step)):
        prompts = dataset[start : start + args.prompts_per_step].repeat_interleave(args.num_generations, 0)[rank::world]
        sequences = policy.generate(prompts, args.max_new_tokens)
        completions = sequences[:, -args.max_new_tokens :]
        rewards = -(completions - prompts[:, -1:]).abs().float().mean(1)
        advantages, mean_reward = group_advantages(rewards, args.num_generations)
        logits = model(sequences[:, :-1])[:, -args.max_new_tokens :]
        logps = logits.log_softmax(-1).gather(-1, completions[..., None]).squeeze(-1)
        optimizer.zero_grad()
        (-advantages[:, None] * logps).mean().backward()
        optimizer.step()
        if rank == 0 and step % 8 == 7:
            print(f"step {step} reward {mean_reward:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
