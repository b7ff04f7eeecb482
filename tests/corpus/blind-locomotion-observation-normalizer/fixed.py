import torch
import torch.distributed as dist
from torch import nn

NUM_OBS, NUM_ACTIONS = 10, 3


class VecEnv:
    def __init__(self, num_envs, coupling):
        self.coupling = coupling
        self.obs = 1.0 + 2.0 * torch.randn(num_envs, NUM_OBS)

    def step(self, actions):
        self.obs = 0.9 * self.obs + 0.1 * actions @ self.coupling + 0.3 * torch.randn_like(self.obs)
        return self.obs


class RunningNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return (x - self.mean) / (self.var.sqrt() + 1e-2)

    @torch.no_grad()
    def update(self, x):
        n = x.shape[0]
        moments = torch.stack([x.mean(0), x.square().mean(0)])
        dist.all_reduce(moments)
        moments /= dist.get_world_size()
        n *= dist.get_world_size()
        batch_mean, batch_var = moments[0], moments[1] - moments[0].square()
        self.count += n
        rate = n / self.count
        shift = batch_mean - self.mean
        self.mean += rate * shift
        self.var += rate * (batch_var - self.var + shift * (batch_mean - self.mean))


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalizer = RunningNorm(NUM_OBS)
        self.mlp = nn.Sequential(nn.Linear(NUM_OBS, 32), nn.ELU(), nn.Linear(32, NUM_ACTIONS))

    def forward(self, obs):
        return self.mlp(self.normalizer(obs))


class DistillationRunner:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.teacher = nn.Linear(NUM_OBS, NUM_ACTIONS).requires_grad_(False)
        self.student = Student()
        coupling = torch.randn(NUM_ACTIONS, NUM_OBS)
        for tensor in self.student.state_dict().values():
            dist.broadcast(tensor, src=0)
        self.optimizer = torch.optim.Adam(self.student.parameters(), lr=3e-3)
        torch.manual_seed(seed + 1 + dist.get_rank())
        self.env = VecEnv(32, coupling)

    def reduce_gradients(self):
        params = list(self.student.parameters())
        flat = torch.cat([p.grad.flatten() for p in params])
        dist.all_reduce(flat)
        flat /= dist.get_world_size()
        for p, piece in zip(params, flat.split([p.numel() for p in params])):
            p.grad.copy_(piece.view_as(p))

    def learn(self, iterations):
        obs = self.env.obs
        for it in range(iterations):
            with torch.no_grad():
                obs = self.env.step(self.student(obs))
            self.student.normalizer.update(obs)
            loss = nn.functional.mse_loss(self.student(obs), self.teacher(obs))
            self.optimizer.zero_grad()
            loss.backward()
            self.reduce_gradients()
            self.optimizer.step()
            if it % 10 == 0 and dist.get_rank() == 0:
                print(f"iteration {it}: behaviour loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runner = DistillationRunner(seed=1)
    runner.learn(30)
    dist.destroy_process_group()
