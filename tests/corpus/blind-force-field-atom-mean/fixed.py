import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

config = {"global_batch": 8, "max_epochs": 3, "lr": 2e-3, "force_coefficient": 10.0, "seed": 0}


def make_structure():
    natoms = int(torch.randint(3, 20, ()))
    pos = 1.5 * torch.randn(natoms, 3)
    edges = ((torch.cdist(pos, pos) < 3.0) & ~torch.eye(natoms, dtype=torch.bool)).nonzero().T
    centred = pos - pos.mean(0)
    return {"z": torch.randint(1, 9, (natoms,)), "pos": pos, "edges": edges, "energy": 0.05 * centred.square().sum(), "forces": -0.1 * centred}


def collate(structures):
    natoms = torch.tensor([len(s["z"]) for s in structures])
    offsets = natoms.cumsum(0) - natoms
    batch = {key: torch.cat([s[key] for s in structures]) for key in ("z", "pos", "forces")}
    batch["edges"] = torch.cat([s["edges"] + offset for s, offset in zip(structures, offsets)], dim=1)
    batch["energy"] = torch.stack([s["energy"] for s in structures])
    batch["graph"] = torch.repeat_interleave(natoms)
    return batch


class MessagePassingPotential(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.embedding = nn.Embedding(9, hidden)
        self.filter = nn.Sequential(nn.Linear(1, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.energy_head = nn.Linear(hidden, 1)
        self.force_head = nn.Linear(hidden, 1)

    def forward(self, data):
        src, dst = data["edges"]
        vec = data["pos"][src] - data["pos"][dst]
        h = self.embedding(data["z"])
        message = h[src] * self.filter(vec.norm(dim=1, keepdim=True))
        atomic = self.energy_head(h.index_add(0, dst, message).tanh()).squeeze(1)
        energy = torch.zeros_like(data["energy"]).index_add(0, data["graph"], atomic)
        return energy, torch.zeros_like(data["pos"]).index_add(0, dst, self.force_head(message) * vec)


class ForcesTrainer:
    def __init__(self, config):
        self.config = config
        torch.manual_seed(config["seed"])
        dataset = [make_structure() for _ in range(64)]
        self.sampler = DistributedSampler(dataset)
        self.loader = DataLoader(dataset, config["global_batch"] // dist.get_world_size(), sampler=self.sampler, collate_fn=collate)
        self.model = DistributedDataParallel(MessagePassingPotential())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=config["lr"])

    def compute_loss(self, energy, forces, batch):
        energy_loss = (energy - batch["energy"]).abs().mean()
        per_atom = (forces - batch["forces"]).norm(dim=1)
        natoms = torch.tensor(len(per_atom))
        dist.all_reduce(natoms)
        force_loss = per_atom.sum() * dist.get_world_size() / natoms
        return energy_loss + self.config["force_coefficient"] * force_loss

    def train(self):
        for epoch in range(self.config["max_epochs"]):
            self.sampler.set_epoch(epoch)
            for batch in self.loader:
                loss = self.compute_loss(*self.model(batch), batch)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            if dist.get_rank() == 0:
                print(f"epoch: {epoch}, loss: {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    ForcesTrainer(config).train()
    dist.destroy_process_group()
