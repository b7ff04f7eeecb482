import copy
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, EPOCHS, SAVE_FREQ = 12, 3, 5
RUN_DIR = Path("checkpoints")


class AdaptiveKL:
    def __init__(self, value, target, horizon):
        self.value, self.target, self.horizon = value, target, horizon

    def update(self, kl):
        error = max(-0.2, min(0.2, kl / self.target - 1))
        self.value *= 1 + error / self.horizon


class PolicyTrainer:
    def __init__(self):
        torch.manual_seed(3)
        prompts = torch.randint(VOCAB, (256, 4))
        policy = nn.Sequential(nn.Embedding(VOCAB, 8), nn.Flatten(), nn.Linear(32, VOCAB))
        self.reference = copy.deepcopy(policy).requires_grad_(False)
        self.actor = DistributedDataParallel(policy)
        self.optimizer = torch.optim.AdamW(self.actor.parameters(), lr=2e-2)
        dataset = TensorDataset(prompts, prompts[:, 0].clone())
        self.sampler = DistributedSampler(dataset, seed=3)
        self.loader = DataLoader(dataset, batch_size=32 // dist.get_world_size(), sampler=self.sampler)
        self.kl_ctrl = AdaptiveKL(0.5, target=0.02, horizon=2)
        self.step = 0

    def save(self):
        if dist.get_rank() == 0:
            state = {"actor": self.actor.module.state_dict(), "optim": self.optimizer.state_dict(), "step": self.step}
            RUN_DIR.mkdir(exist_ok=True)
            torch.save(state, RUN_DIR / "partial.tmp")
            os.replace(RUN_DIR / "partial.tmp", RUN_DIR / f"step_{self.step:06d}.pt")
        dist.barrier()

    def load(self):
        saved = sorted(RUN_DIR.glob("step_*.pt"))
        if saved:
            state = torch.load(saved[-1])
            self.actor.module.load_state_dict(state["actor"])
            self.optimizer.load_state_dict(state["optim"])
            self.step = state["step"]

    def update(self, prompts, answers):
        logp = self.actor(prompts).log_softmax(-1)
        kl = (logp.exp() * (logp - self.reference(prompts).log_softmax(-1))).sum(-1).mean()
        expected_reward = logp.exp().gather(1, answers[:, None]).mean()
        self.optimizer.zero_grad()
        (self.kl_ctrl.value * kl - expected_reward).backward()
        self.optimizer.step()
        mean_kl = kl.detach() / dist.get_world_size()
        dist.all_reduce(mean_kl)
        self.kl_ctrl.update(mean_kl.item())

    def fit(self):
        self.load()
        first_epoch, done = divmod(self.step, len(self.loader))
        for epoch in range(first_epoch, EPOCHS):
            self.sampler.set_epoch(epoch)
            for index, batch in enumerate(self.loader):
                if epoch == first_epoch and index < done:
                    continue
                self.update(*batch)
                self.step += 1
                if self.step % SAVE_FREQ == 0:
                    self.save()
        if dist.get_rank() == 0:
            norm = nn.utils.get_total_norm(self.actor.parameters())
            print(f"step {self.step} beta {self.kl_ctrl.value:.4f} weight norm {norm:.6f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    PolicyTrainer().fit()
    dist.barrier()
    dist.destroy_process_group()
