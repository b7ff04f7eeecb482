import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

VOCAB, PROMPT_LEN, NEW_TOKENS = 16, 5, 6


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 24)
        self.rnn = nn.GRU(24, 24, batch_first=True)
        self.head = nn.Linear(24, VOCAB)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


class GenerationController:
    def __init__(self, model, seed):
        self.model = model
        self.rng = torch.Generator()
        self.rng.manual_seed(seed + dist.get_rank())

    @torch.no_grad()
    def generate(self, tokens):
        for _ in range(NEW_TOKENS):
            probs = self.model(tokens)[:, -1].softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(probs, 1, generator=self.rng)], 1)
        return tokens


def main(args):
    dist.init_process_group("gloo")
    torch.manual_seed(args.seed)
    prompts = torch.randint(VOCAB, (96, PROMPT_LEN))
    sampler = DistributedSampler(prompts, seed=args.seed)
    loader = DataLoader(prompts, batch_size=args.prompts_per_rank, sampler=sampler)
    policy = DistributedDataParallel(TinyLM())
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    controller = GenerationController(policy.module, args.sampling_seed)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            sequences = controller.generate(batch.repeat_interleave(args.group_size, 0))
            completions = sequences[:, PROMPT_LEN:]
            rewards = (completions % 2 == sequences[:, :1] % 2).float().mean(1).view(-1, args.group_size)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            logp = policy(sequences[:, :-1])[:, PROMPT_LEN - 1 :].log_softmax(-1)
            logp = logp.gather(-1, completions[..., None]).squeeze(-1)
            optimizer.zero_grad()
            (-advantages.view(-1, 1) * logp).mean().backward()
            optimizer.step()
        print(f"rank {dist.get_rank()} epoch {epoch} samples {completions[:2].tolist()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--sampling-seed", type=int, default=42)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--prompts-per-rank", type=int, default=6)
    parser.add_argument("--group-size", type=int, default=4)
    main(parser.parse_args())
