import argparse
import os

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset


def parse_args():
    parser = argparse.ArgumentParser(description="Train a bag-of-words sentiment classifier")
    parser.add_argument("--output_dir", default="output")
    parser.add_argument("--num_train_epochs", type=int, default=3)
    parser.add_argument("--per_device_batch_size", type=int, default=8)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=2)
    parser.add_argument("--checkpointing_steps", type=int, default=5)
    parser.add_argument("--resume_from_checkpoint", default=None)
    return parser.parse_args()


def main():
    args = parse_args()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.gradient_accumulation_steps)
    set_seed(13)
    counts = torch.rand(192, 30)
    dataset = TensorDataset(counts, ((counts - 0.5) @ torch.randn(30) > 0).long())
    model = torch.nn.Sequential(torch.nn.Linear(30, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer = accelerator.prepare(model, optimizer)

    def loader_for(epoch):
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(50 + epoch)).tolist()
        return accelerator.prepare(DataLoader(dataset, batch_size=args.per_device_batch_size, sampler=order))

    batches_per_epoch = len(dataset) // (args.per_device_batch_size * accelerator.num_processes)
    updates_per_epoch = batches_per_epoch // args.gradient_accumulation_steps
    completed_steps = first_epoch = resume_step = 0
    if args.resume_from_checkpoint:
        accelerator.load_state(args.resume_from_checkpoint)
        completed_steps = int(os.path.basename(os.path.normpath(args.resume_from_checkpoint)).split("_")[-1])
        first_epoch = completed_steps // updates_per_epoch
        resume_step = completed_steps % updates_per_epoch * args.gradient_accumulation_steps

    for epoch in range(first_epoch, args.num_train_epochs):
        dataloader = loader_for(epoch)
        if epoch == first_epoch and resume_step:
            dataloader = accelerator.skip_first_batches(dataloader, resume_step)
        for features, labels in dataloader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(features), labels)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                completed_steps += 1
                if completed_steps % args.checkpointing_steps == 0:
                    accelerator.save_state(os.path.join(args.output_dir, f"step_{completed_steps}"))
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f} after {completed_steps} steps")
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
    PartialState().destroy_process_group()
