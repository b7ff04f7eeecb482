import time
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
def send(tensor):
    dist.broadcast(tensor, src=rank)
def receive():
    tensor = torch.empty(4)
    dist.broadcast(tensor, src=1 - rank)
    return tensor
for step in range(30):
    mine = torch.full((4,), float(rank))
    if rank == 0:
        send(mine)
        theirs = receive()
    else:
        theirs = receive()
        send(mine)
    assert theirs[0] == 1 - rank
    time.sleep(0.02)
print("finished", rank)
