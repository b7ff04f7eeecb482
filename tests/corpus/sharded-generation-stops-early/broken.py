import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

END = 0


@torch.no_grad()
def generate(model, budget):
    token, text, done = torch.ones(1, dtype=torch.long), [], False
    while not done:
        token = model(token).argmax(-1).clamp(min=1) * (len(text) < budget)
        text.append(token.item())
        done = text[-1] == END
    return text


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    fully_shard(model, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for round_ in range(3):
        sample = torch.tensor(generate(model, 4 + round_ * dist.get_rank()))
        nn.functional.cross_entropy(model(sample[:-1]), sample[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


main()
