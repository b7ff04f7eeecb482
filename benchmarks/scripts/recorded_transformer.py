"""A transformer under DDP that takes a few steps whenever it is asked to, and answers with the time that they took.

usage: recorded_transformer.py SOCKET WIDTH [DebugMode]
"""

import contextlib
import functools
import sys
import time
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, LENGTH = 256, 64


@contextlib.contextmanager
def debug_mode():
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes(hash_inputs=True):
        yield


def trainer(width):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, width), nn.TransformerEncoder(layer, 4), nn.Linear(width, VOCABULARY)
    )
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    samples = TensorDataset(torch.randint(VOCABULARY, (1 << 15, LENGTH + 1)))
    batches = functools.cache(lambda batch: iter(DataLoader(samples, batch)))

    def step(batch):
        (tokens,) = next(batches(batch))
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    dist.init_process_group("gloo")
    step = trainer(int(sys.argv[2]))
    around = debug_mode if "DebugMode" in sys.argv else contextlib.nullcontext
    with Client(sys.argv[1]) as driver:
        driver.send(step(1))  # nothing is timed until every job has started
        for steps, batch in iter(driver.recv, None):
            start = time.perf_counter()
            for _ in range(steps):
                with around():
                    step(batch)
            driver.send((time.perf_counter() - start) / steps)
    dist.barrier()
