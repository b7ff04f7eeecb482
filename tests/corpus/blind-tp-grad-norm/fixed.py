import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

VOCAB, DIM, MAX_GRAD_NORM = 32, 16, 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(DIM, eps=1e-6)
        self.gate_proj = nn.Linear(DIM, 4 * DIM, bias=False)
        self.up_proj = nn.Linear(DIM, 4 * DIM, bias=False)
        self.down_proj = nn.Linear(4 * DIM, DIM, bias=False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def get_grad_norm(parameters, tp_group):
    squares = 0.0
    for p in parameters:
        copies = 1 if isinstance(p, DTensor) else tp_group.size()
        squares = squares + local(p.grad).square().sum() / copies
    dist.all_reduce(squares, group=tp_group)
    return squares.sqrt()


@torch.no_grad()
def clip_by_total_norm(parameters, total_norm):
    factor = (MAX_GRAD_NORM / (total_norm + 1e-6)).clamp(max=1.0)
    for p in parameters:
        local(p.grad).mul_(factor)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    torch.manual_seed(8)
    corpus = torch.randint(1, 3, (64, 17)).cumsum(1) % VOCAB
    loader = DataLoader(corpus, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(8))

    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(VOCAB, DIM), *blocks, nn.Linear(DIM, VOCAB, bias=False))
    for block in blocks:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(block, mesh, plan)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.3, momentum=0.9, foreach=False)

    for epoch in range(2):
        for step, tokens in enumerate(loader):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            grad_norm = get_grad_norm(parameters, mesh.get_group())
            clip_by_total_norm(parameters, grad_norm)
            optimizer.step()
            if dist.get_rank() == 0 and step == 0:
                print(f"epoch {epoch} loss {loss.item():.5f} grad norm {grad_norm.item():.5f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
