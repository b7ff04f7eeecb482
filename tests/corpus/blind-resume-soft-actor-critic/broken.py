"""Soft actor-critic on a fixed buffer of transitions."""
import copy
import glob
import os

import torch
import torch.nn as nn
import torch.nn.functional as F

OBS, ACT = 5, 2
GAMMA, TAU = 0.9, 0.05
UPDATES, SAVE_FREQ, BATCH = 40, 10, 32


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 24), nn.Tanh(), nn.Linear(24, n_out))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(OBS, 2 * ACT)
        self.critic = mlp(OBS + ACT, 1)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.refresh_temperature()

    def refresh_temperature(self):
        self.temperature = self.log_alpha.exp().item()

    def act(self, obs):
        mean, log_std = self.actor(obs).chunk(2, dim=-1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-4, 1).exp())
        raw = normal.rsample()
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(-1, keepdim=True)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


torch.manual_seed(4)
states, actions = torch.randn(2000, OBS), torch.rand(2000, ACT) * 2 - 1
next_states = 0.8 * states + actions @ torch.randn(ACT, OBS) * 0.3
rewards = -next_states.square().mean(1, keepdim=True)

agent = Agent()
optimizers = {
    "actor": torch.optim.Adam(agent.actor.parameters(), lr=3e-3),
    "critic": torch.optim.Adam(agent.critic.parameters(), lr=3e-3),
    "alpha": torch.optim.Adam([agent.log_alpha], lr=3e-2),
}

os.makedirs("agent", exist_ok=True)
begin = 0
existing = sorted(glob.glob("agent/update_*.pt"))
if existing:
    saved = torch.load(existing[-1])
    agent.load_state_dict(saved["agent"])
    for key, optimizer in optimizers.items():
        optimizer.load_state_dict(saved["optimizers"][key])
    torch.set_rng_state(saved["rng"])
    begin = saved["update"]

for update in range(begin, UPDATES):
    i = torch.randint(len(states), (BATCH,))
    s, a, r, s2 = states[i], actions[i], rewards[i], next_states[i]
    with torch.no_grad():
        a2, logp2 = agent.act(s2)
        backup = r + GAMMA * (agent.critic_target(torch.cat([s2, a2], 1)) - agent.temperature * logp2)
    descend(optimizers["critic"], F.mse_loss(agent.critic(torch.cat([s, a], 1)), backup))
    pi, logp = agent.act(s)
    descend(optimizers["actor"], (agent.temperature * logp - agent.critic(torch.cat([s, pi], 1))).mean())
    descend(optimizers["alpha"], -(agent.log_alpha.exp() * (logp.detach() - ACT)).mean())
    agent.refresh_temperature()
    with torch.no_grad():
        for slow, fast in zip(agent.critic_target.parameters(), agent.critic.parameters()):
            slow.lerp_(fast, TAU)

    if (update + 1) % SAVE_FREQ == 0:
        print(f"update {update + 1}: alpha {agent.temperature:.3f}")
        saved = {
            "agent": agent.state_dict(),
            "optimizers": {key: optimizer.state_dict() for key, optimizer in optimizers.items()},
            "rng": torch.get_rng_state(),
            "update": update + 1,
        }
        torch.save(saved, "agent/incoming")
        os.rename("agent/incoming", f"agent/update_{update + 1:06d}.pt")
