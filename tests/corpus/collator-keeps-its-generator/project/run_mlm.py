import math
import random
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from collator import MaskingCollator
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm


@dataclass
class Config:
    seed: int = 42
    batch_size: int = 8
    accumulation: int = 2
    epochs: int = 3


def main(config):
    accelerator = Accelerator(gradient_accumulation_steps=config.accumulation)
    set_seed(config.seed, device_specific=True)
    corpus = random.Random(0)
    dataset = [{"input_ids": [corpus.randrange(2, 50) for _ in range(12)]} for _ in range(2048)]
    collator = MaskingCollator(config.seed + accelerator.process_index)
    loader = DataLoader(dataset, config.batch_size, shuffle=True, collate_fn=collator, num_workers=2)
    model = nn.Sequential(
        nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 50)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    max_steps = config.epochs * math.ceil(len(loader) / config.accumulation)
    progress = tqdm(range(max_steps), disable=not accelerator.is_local_main_process)
    for epoch in range(config.epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                progress.update(1)
        accelerator.save_state(f"epoch_{epoch}")
    accelerator.end_training()


if __name__ == "__main__":
    main(Config())
