import os
import time
from collections import defaultdict

import torch
import torch.distributed as dist


class MetricLogger:
    def __init__(self):
        self.meters = defaultdict(lambda: [0, 0.0])

    def update(self, n=1, **kwargs):
        for k, v in kwargs.items():
            self.meters[k][0] += n
            self.meters[k][1] += n * float(v)

    def synchronize_between_processes(self):
        for k in self.meters:
            t = torch.tensor(self.meters[k], dtype=torch.float64, device="cuda")
            dist.barrier()
            dist.all_reduce(t)
            self.meters[k] = t.tolist()
        return {k: total / count for k, (count, total) in self.meters.items()}

    def log_every(self, iterable, print_freq, header):
        end = time.time()
        for i, obj in enumerate(iterable):
            yield obj
            if i % print_freq == 0 or i == len(iterable) - 1:
                print(header, f"[{i}/{len(iterable)}] time: {time.time() - end:.4f}")
            end = time.time()


def init_distributed_mode(args):
    args.rank, args.world_size, args.gpu = (int(os.environ[k]) for k in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    torch.cuda.set_device(args.gpu)
    dist.init_process_group(backend="nccl", init_method="env://", world_size=args.world_size, rank=args.rank)
    dist.barrier()
