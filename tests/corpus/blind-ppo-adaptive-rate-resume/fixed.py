import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

STD = 0.5


class PPO:
    def __init__(self, learning_rate=1e-4, desired_kl=0.01):
        self.actor = nn.Sequential(nn.Linear(6, 32), nn.ELU(), nn.Linear(32, 3))
        self.ddp = nn.parallel.DistributedDataParallel(self.actor)
        self.optimizer = torch.optim.Adam(self.actor.parameters(), lr=learning_rate)
        self.learning_rate = learning_rate
        self.desired_kl = desired_kl

    @torch.no_grad()
    def collect(self, num_envs):
        obs = torch.randn(num_envs, 6)
        mean = self.actor(obs)
        actions = mean + STD * torch.randn_like(mean)
        goal = obs[:, :3] - obs[:, 3:]
        advantage = (mean - goal).norm(dim=1) - (actions - goal).norm(dim=1)
        return obs, actions, mean, advantage

    def adapt(self, kl):
        dist.all_reduce(kl)
        kl = kl.item() / dist.get_world_size()
        if kl > 2 * self.desired_kl:
            self.learning_rate = max(1e-5, self.learning_rate / 1.5)
        elif 0 < kl < self.desired_kl / 2:
            self.learning_rate = min(1e-2, self.learning_rate * 1.5)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate

    def update(self, obs, actions, old_mean, advantage):
        for _ in range(2):
            mean = self.ddp(obs)
            self.adapt((mean.detach() - old_mean).square().sum(1).mean() / (2 * STD**2))
            ratio = (((actions - old_mean).square() - (actions - mean).square()).sum(1) / (2 * STD**2)).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    def save(self, path, next_iteration):
        rng = [None] * dist.get_world_size()
        dist.all_gather_object(rng, torch.get_rng_state())
        if dist.get_rank() == 0:
            state = {"actor": self.actor.state_dict(), "optimizer": self.optimizer.state_dict(), "iter": next_iteration, "rng": rng}
            torch.save(state, path + ".tmp")
            os.replace(path + ".tmp", path)
        dist.barrier()

    def load(self, path):
        state = torch.load(path)
        self.actor.load_state_dict(state["actor"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.learning_rate = self.optimizer.param_groups[0]["lr"]
        torch.set_rng_state(state["rng"][dist.get_rank()])
        return state["iter"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--max_iterations", type=int, default=20)
    parser.add_argument("--save_interval", type=int, default=5)
    parser.add_argument("--log_dir", default="logs")
    parser.add_argument("--checkpoint")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    os.makedirs(args.log_dir, exist_ok=True)
    torch.manual_seed(1 + dist.get_rank())
    alg = PPO()
    start = alg.load(args.checkpoint) if args.checkpoint else 0
    for it in range(start, args.max_iterations):
        alg.update(*alg.collect(num_envs=64))
        if (it + 1) % args.save_interval == 0:
            alg.save(os.path.join(args.log_dir, f"model_{it + 1}.pt"), it + 1)
            if dist.get_rank() == 0:
                print(f"iteration {it + 1}: learning rate {alg.learning_rate:.2e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
