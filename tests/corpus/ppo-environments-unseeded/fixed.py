import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from envs import VectorEnv
from torch import nn
from torch.distributions import Categorical


@dataclass
class Args:
    seed: int = 1
    num_envs: int = 4
    num_steps: int = 32
    total_timesteps: int = 10_000_000


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

    def get_action(self, x, action=None):
        probs = Categorical(logits=self.actor(x))
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action)


if __name__ == "__main__":
    args = Args()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    run_name = f"walk__{args.seed}__{int(time.time())}"
    torch.manual_seed(args.seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 2.5e-4)
    torch.manual_seed(args.seed + rank)
    np.random.seed(args.seed + rank)
    envs = VectorEnv(args.num_envs)
    next_obs = torch.Tensor(envs.reset(seed=args.seed + 100 * rank))
    obs = torch.zeros(args.num_steps, args.num_envs, 4)
    actions, logprobs, rewards = torch.zeros(3, args.num_steps, args.num_envs)
    batch_size = args.num_steps * args.num_envs

    for iteration in range(1, args.total_timesteps // batch_size):
        for step in range(args.num_steps):
            obs[step] = next_obs
            with torch.no_grad():
                actions[step], logprobs[step] = agent.get_action(next_obs)
            next_obs, reward = envs.step(actions[step].numpy())
            next_obs, rewards[step] = torch.Tensor(next_obs), torch.tensor(reward)
        inds = np.arange(batch_size)
        for _ in range(4):
            np.random.shuffle(inds)
            for start in range(0, batch_size, 32):
                mb = inds[start : start + 32]
                _, logprob = agent.get_action(obs.flatten(0, 1)[mb], actions.flatten()[mb])
                ratio = (logprob - logprobs.flatten()[mb]).exp()
                optimizer.zero_grad()
                (-rewards.flatten()[mb] * ratio.clamp(0.8, 1.2)).mean().backward()
                for param in agent.parameters():
                    dist.all_reduce(param.grad)
                    param.grad /= world_size
                optimizer.step()
        print(run_name, iteration, rewards.mean())
