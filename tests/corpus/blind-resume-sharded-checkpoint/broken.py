from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TOTAL_STEPS = 30
SAVE_EVERY = 10
GLOBAL_BATCH = 32


class CheckpointManager:
    def __init__(self, root, model, optimizer):
        self.root, self.model, self.optimizer = Path(root), model, optimizer

    def _state(self, step):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": torch.tensor(step),
        }

    def save(self, step):
        dcp.save(self._state(step), checkpoint_id=self.root / f"step-{step:06d}")

    def restore(self):
        finished = sorted(self.root.glob("step-*/.metadata"))
        if not finished:
            return 0
        state = self._state(0)
        dcp.load(state, checkpoint_id=finished[-1].parent)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return int(state["step"])


def rows_for(step, n_rows):
    epoch, position = divmod(step, n_rows // GLOBAL_BATCH)
    order = torch.randperm(n_rows, generator=torch.Generator().manual_seed(1000 + epoch))
    return order.split(GLOBAL_BATCH)[position].chunk(dist.get_world_size())[dist.get_rank()]


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(5)
    inputs = torch.randn(512, 12)
    targets = torch.tanh(inputs @ torch.randn(12, 4))
    model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 4))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    manager = CheckpointManager("checkpoints", model, optimizer)

    step = manager.restore()
    while step < TOTAL_STEPS:
        rows = rows_for(step, len(inputs))
        loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % SAVE_EVERY == 0:
            manager.save(step)
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
