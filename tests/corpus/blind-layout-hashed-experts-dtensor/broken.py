import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

CFG = dict(vocab=32, dim=16, hidden=24, experts=4, seq_len=8, batch=6, steps=20, lr=0.3)


class HashedExperts(nn.Module):
    """A token's id picks its expert."""

    def __init__(self, n, dim, hidden):
        super().__init__()
        self.w_in = nn.Parameter(torch.randn(n, dim, hidden) / dim**0.5)
        self.w_out = nn.Parameter(torch.randn(n, hidden, dim) / hidden**0.5)

    @staticmethod
    def compute(x, ids, w_in, w_out):
        which = ids % len(w_in)
        inner = F.silu(torch.einsum("bsd,bsdh->bsh", x, w_in[which]))
        return torch.einsum("bsh,bshd->bsd", inner, w_out[which])

    def forward(self, x, ids):
        if not isinstance(x, DTensor):
            return self.compute(x, ids, self.w_in, self.w_out)
        mesh = x.device_mesh
        whole = x.redistribute(mesh, [Replicate()])
        local = whole.to_local()
        y = self.compute(local, ids, self.w_in.to_local(), self.w_out.to_local())
        return DTensor.from_local(y, mesh, [Partial()]).redistribute(mesh, [Shard(1)])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(CFG["vocab"], CFG["dim"])
        self.ffn_norm = nn.LayerNorm(CFG["dim"])
        self.moe = HashedExperts(CFG["experts"], CFG["dim"], CFG["hidden"])
        self.output = nn.Linear(CFG["dim"], CFG["vocab"], bias=False)

    def forward(self, ids):
        h = self.tok_embeddings(ids)
        return self.output(h + self.moe(self.ffn_norm(h), ids))


def apply_tp(model, mesh):
    parallelize_module(model, mesh, {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False),
        "ffn_norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    })
    model.moe.w_in = nn.Parameter(distribute_tensor(model.moe.w_in.data, mesh, [Shard(2)]))
    model.moe.w_out = nn.Parameter(distribute_tensor(model.moe.w_out.data, mesh, [Shard(1)]))


def token_stream():
    g = torch.Generator().manual_seed(77)
    while True:
        ids = torch.randint(CFG["vocab"], (CFG["batch"], CFG["seq_len"]), generator=g)
        yield ids, (5 * ids + 3) % CFG["vocab"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(76)
    model = Model()
    if dist.get_world_size() > 1:
        apply_tp(model, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)))
    optimizer = torch.optim.SGD(model.parameters(), lr=CFG["lr"], foreach=False)
    stream = token_stream()
    for step in range(1, CFG["steps"] + 1):
        ids, labels = next(stream)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        if step % 5 == 0 and dist.get_rank() == 0:
            print(f"step: {step:3}  loss: {loss.item():.4f}")
    dist.destroy_process_group()
