"""Behaviour cloning on a weighted mixture of two robots' trajectories."""

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, Dataset

SEED = 11
EPOCHS = 4


class Mixture(Dataset):
    """Each index draws a robot, a trajectory and a frame."""

    def __init__(self, robots, weights, draws):
        self.robots = robots
        self.weights = weights
        self.draws = draws
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.draws

    def __getitem__(self, index):
        rng = np.random.default_rng([SEED, self.epoch, index])
        robot = self.robots[rng.choice(len(self.robots), p=self.weights)]
        trajectory = robot[rng.integers(len(robot))]
        frame = rng.integers(len(trajectory) - 1)
        return {"state": trajectory[frame], "action": trajectory[frame + 1] - trajectory[frame]}


def record(trajectories, gain):
    states = [torch.randn(trajectories, 6)]
    for _ in range(49):
        states.append(gain * states[-1] + 0.05 * torch.randn(trajectories, 6))
    return torch.stack(states, dim=1)


def main():
    accelerator = Accelerator(cpu=True)
    set_seed(SEED)
    mixture = Mixture([record(60, 0.95), record(40, 0.9)], weights=[0.7, 0.3], draws=128)
    loader = DataLoader(
        mixture,
        batch_size=8,
        num_workers=2,
        persistent_workers=True,
    )
    policy = nn.Sequential(nn.Linear(6, 32), nn.SiLU(), nn.Linear(32, 6))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    policy, optimizer, loader = accelerator.prepare(policy, optimizer, loader)

    for epoch in range(EPOCHS):
        mixture.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.mse_loss(policy(batch["state"]), batch["action"])
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch} loss {loss.item():.5f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
