"""A small transformer that learns to write text, and ends on the same bits however it is launched.

    python examples/language_model.py
    torchrun --standalone --nproc-per-node 3 examples/language_model.py

With `--checkpoint FILE`, kill it at any time and start it again on any number of ranks.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import instep

CONTEXT = 64  # bytes
PAD = 0


class Writer(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.05, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        for table in (self.bytes, self.places):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, text):
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        hidden = self.bytes(text) + self.places.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return F.linear(self.norm(hidden), self.bytes.weight)


def read_lines(path):
    """Every distinct line, in pieces that fit the context. By default, those of the manual that comes with Python."""
    text = path.read_text("utf-8-sig", "replace") if path else "\n".join(topics.values())
    lines = [re.sub(r"[\s\0]+", " ", line).strip().encode() for line in text.splitlines()]
    pieces = [line[start : start + CONTEXT] for line in lines for start in range(0, len(line), CONTEXT)]
    return [piece for piece in dict.fromkeys(pieces) if len(piece) > 8]


def pad(lines):
    return pad_sequence([torch.tensor([*b"\n", *line]) for line in lines], batch_first=True, padding_value=PAD)


def score(model, text):
    """For each line, its summed loss and how many bytes that is the sum over."""
    targets = text[:, 1:]
    losses = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="none")
    return losses.view_as(targets).sum(1), (targets != PAD).sum(1)


def evaluate(run, model, lines):
    model.eval()
    losses, counts = run.map(lambda text: score(model, text.to(run.device)), lines, batch_size=128, collate_fn=pad)
    model.train()
    return losses.sum() / counts.sum()


@torch.no_grad()
def write(model, start, device):
    model.eval()
    text = torch.tensor([[*b"\n", *start.encode()]], device=device)
    while text.shape[1] < CONTEXT:
        text = torch.cat([text, torch.multinomial((2 * model(text)[:, -1]).softmax(1), 1)], 1)
    return bytes(text[0, 1:].tolist()).decode(errors="replace")


def save(parts, path):
    unfinished = path.with_name(f"{path.name}.part")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(path)  # so that a kill never leaves half a checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=50, help="steps between reports and checkpoints")
    parser.add_argument("--checkpoint", type=Path, help="save here, and resume from here if it exists")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    lines = read_lines(options.text)
    held_out, training = lines[::50], [line for number, line in enumerate(lines) if number % 50]
    if not training:
        parser.error(f"{options.text} holds too little text")

    instep.seed(0)
    model = Writer()
    run = instep.Exact(model, seed=0, shards=6, device=options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / options.steps))
    loader = run.loader(training, batch_size=36, shuffle=True, collate_fn=pad)

    def say(text):
        if run.rank == 0:
            print(text, flush=True)

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "run": run}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
        say(f"resumed after step {run.step}")

    while run.step < options.steps:
        for step in loader:
            for text in step:
                losses, counts = score(model, text.to(run.device))
                run.backward(losses.sum() / counts.sum(), weight=counts.sum())
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if run.step % options.every == 0:
                if options.checkpoint and run.rank == 0:
                    save(parts, options.checkpoint)
                say(f"step {run.step}: loss {step.loss:.3f}")
            if run.step == options.steps:
                break

    say(f"held-out loss {evaluate(run, model, held_out):.3f}")
    say(f"sample: {write(model, 'The ', run.device)!r}")
    say(f"fingerprint {instep.fingerprint(model, optimizer)}")


if __name__ == "__main__":
    main()
