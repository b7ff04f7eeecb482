"""Knowledge distillation with a Jensen-Shannon loss on response tokens."""
import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCAB, IGNORE = 30, -100


def build_lm(width):
    return nn.Sequential(nn.Embedding(VOCAB, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, VOCAB))


def make_dialogues(count, length=20):
    rows = []
    for _ in range(count):
        input_ids = torch.randint(1, VOCAB, (length,))
        labels = input_ids.clone()
        labels[: int(torch.randint(2, length - 1, ()))] = IGNORE
        rows.append({"input_ids": input_ids, "labels": labels})
    return rows


def jsd(student_logits, teacher_logits, beta):
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    mixture = ((1 - beta) * student.exp() + beta * teacher.exp()).log()
    return (beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)).sum(-1)


def update(student, teacher, optimizer, window, beta):
    total = 0.0
    for i, batch in enumerate(window):
        inputs, response = batch["input_ids"][:, :-1], batch["labels"][:, 1:] != IGNORE
        with torch.no_grad():
            teacher_logits = teacher(inputs)
        with nullcontext() if i == len(window) - 1 else student.no_sync():
            divergence = jsd(student(inputs)[response], teacher_logits[response], beta)
            loss = divergence.mean() / len(window)
            loss.backward()
        total += loss.item()
    nn.utils.clip_grad_norm_(student.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return total


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--global_batch_size", type=int, default=8)
    parser.add_argument("--per_device_train_batch_size", type=int, default=2)
    parser.add_argument("--num_train_epochs", type=int, default=2)
    parser.add_argument("--beta", type=float, default=0.5)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    accumulation = args.global_batch_size // (args.per_device_train_batch_size * dist.get_world_size())
    torch.manual_seed(13)
    dataset = make_dialogues(64)
    teacher = build_lm(48).eval().requires_grad_(False)
    student = nn.parallel.DistributedDataParallel(build_lm(16))
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)
    sampler = DistributedSampler(dataset, seed=13)
    loader = DataLoader(dataset, batch_size=args.per_device_train_batch_size, sampler=sampler)
    for epoch in range(args.num_train_epochs):
        sampler.set_epoch(epoch)
        window = []
        for batch in loader:
            window.append(batch)
            if len(window) == accumulation:
                loss = update(student, teacher, optimizer, window, args.beta)
                window = []
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
