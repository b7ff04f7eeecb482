import torch
import torch.distributed as dist
from torch import nn

OBS, ACT, ENVS, HORIZON, SIGMA = 6, 2, 32, 8, 0.3


class RunningMeanStd(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("count", torch.ones(()))

    @torch.no_grad()
    def update(self, x):
        moments = torch.stack([torch.ones_like(x).sum(0), x.sum(0), x.square().sum(0)])
        dist.all_reduce(moments)
        n, mean = moments[0, 0], moments[1] / moments[0]
        var = moments[2] / n - mean.square()
        delta, total = mean - self.running_mean, self.count + n
        self.running_var.copy_((self.running_var * self.count + var * n + delta**2 * self.count * n / total) / total)
        self.running_mean.add_(delta * n / total)
        self.count.copy_(total)

    def forward(self, x):
        return (x - self.running_mean) / (self.running_var + 1e-5).sqrt()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.obs_norm = RunningMeanStd(OBS)
        self.body = nn.Sequential(nn.Linear(OBS, 32), nn.Tanh(), nn.Linear(32, ACT + 1))

    def forward(self, obs):
        out = self.body(self.obs_norm(obs))
        return torch.distributions.Normal(out[:, :ACT], SIGMA), out[:, ACT]


@torch.no_grad()
def play(agent):
    obs, trace = torch.randn(ENVS, OBS) * 2 + 1, []
    for _ in range(HORIZON):
        policy, value = agent(obs)
        action = policy.sample()
        following = 0.9 * obs + 0.3 * action.repeat(1, OBS // ACT)
        reward = -following.square().mean(1) / 5
        trace.append((obs, action, policy.log_prob(action).sum(1), reward, reward - value))
        obs = following
    return [torch.cat(column) for column in zip(*trace, strict=True)]


def average_gradients(agent):
    grads = [p.grad for p in agent.parameters()]
    flat = torch.cat([g.flatten() for g in grads])
    dist.all_reduce(flat)
    for grad, chunk in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
        grad.copy_(chunk.view_as(grad) / dist.get_world_size())


dist.init_process_group("gloo")
torch.manual_seed(42 + dist.get_rank())
agent = Agent()
for tensor in agent.state_dict().values():
    dist.broadcast(tensor, 0)
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)

for _ in range(10):
    obs, actions, old_logp, returns, advantages = play(agent)
    for _ in range(2):
        policy, value = agent(obs)
        ratio = (policy.log_prob(actions).sum(1) - old_logp).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        optimizer.zero_grad()
        (0.5 * (value - returns).square() - surrogate).mean().backward()
        average_gradients(agent)
        optimizer.step()
    agent.obs_norm.update(obs)

norm = nn.utils.get_total_norm(agent.parameters())
print(f"rank {dist.get_rank()} weight norm {norm:.6f} obs mean {agent.obs_norm.running_mean[0]:.6f}", flush=True)
dist.barrier()
dist.destroy_process_group()
