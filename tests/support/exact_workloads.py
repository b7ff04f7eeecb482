"""Small models with everything that tends to make a result depend on the number of ranks."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, TensorDataset

import instep

SAMPLES, BATCH = 45, 16  # the last batch is ragged


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), lr=1e-2)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1]), len(batch[1])


@dataclass
class Workload:
    model: nn.Module
    dataset: Dataset
    loss: Callable = classify  # gives the mean and its weight
    collate: Callable | None = None
    optimizers: Callable = adamw
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False))


def train(build, shards=8, epochs=2, batch_size=BATCH, loader_options=None, **options):
    """Fingerprints of the model, the optimizers and the losses."""
    instep.seed(0)
    work = build()
    losses = []
    with instep.Exact(work.model, seed=3, shards=shards, **options) as run:
        optimizers = work.optimizers(work.model)
        loader = run.loader(work.dataset, batch_size, shuffle=True, collate_fn=work.collate, **loader_options or {})
        for _ in range(epochs):
            for step in loader:
                take_step(run, work, optimizers, step)
                losses.append(step.loss)
    assert all(loss.isfinite() for loss in losses)
    return instep.fingerprint(work.model), instep.fingerprint(optimizers, work.scaler), instep.fingerprint(losses)


def take_step(run, work, optimizers, step):
    for batch in step:
        run.backward(*work.loss(work.model, batch), scaler=work.scaler)
    for optimizer in optimizers:
        work.scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(work.model.parameters(), 1.0)
    for optimizer in optimizers:
        work.scaler.step(optimizer)
        optimizer.zero_grad()
    work.scaler.update()


def vectors(width=8, samples=SAMPLES):
    return TensorDataset(torch.randn(samples, width), torch.randint(4, (samples,)))


class Augmented(Dataset):
    def __init__(self):
        self.images, self.labels = torch.randn(SAMPLES, 3, 8, 8), torch.randint(4, (SAMPLES,))
        self.own = np.random.default_rng()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        image = self.images[index] + 0.1 * torch.randn(3, 8, 8) + 0.1 * np.random.randn()
        image = image.roll(int(self.own.integers(3)), 1)
        return image.flip(2) if random.random() < 0.5 else image, self.labels[index]


def sentences():
    return [torch.randint(1, 32, (random.randint(3, 11),)) for _ in range(SAMPLES)]


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def mlp():
    return Workload(nn.Sequential(nn.Linear(8, 33), nn.ReLU(), nn.Dropout(0.3), nn.Linear(33, 4)), vectors())


def gpt2(dropout=0.1):
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, tokens):
        labels = tokens.masked_fill(tokens == 0, -100)
        return model(tokens, attention_mask=tokens != 0, labels=labels).loss, (tokens[:, 1:] != 0).sum()

    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = GPT2Config(
        vocab_size=32, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1, **drops
    )
    return Workload(GPT2LMHeadModel(config).train(), sentences(), loss, padded)


def bert():
    from transformers import BertConfig, BertForMaskedLM

    def mask(rows):
        tokens = padded(rows)
        hidden = (torch.rand(tokens.shape) < 0.15) & (tokens != 0)  # some shards get no masked token at all
        return tokens.masked_fill(hidden, 1), tokens.masked_fill(~hidden, -100)

    def loss(model, batch):
        return model(batch[0], attention_mask=batch[0] != 0, labels=batch[1]).loss, (batch[1] != -100).sum()

    config = BertConfig(vocab_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    return Workload(BertForMaskedLM(config).train(), sentences(), loss, mask)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width, momentum=None)),
        )

    def forward(self, x):
        return F.relu(x + self.body(x))


def resnet():
    stem = nn.Conv2d(3, 6, 3, padding=1), nn.InstanceNorm2d(6, track_running_stats=True)
    model = nn.Sequential(*stem, Residual(6), nn.MaxPool2d(2), Residual(6), nn.Flatten(), nn.Linear(96, 4))

    def fused(model):
        return [torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)]

    return Workload(model.to(memory_format=torch.channels_last), Augmented(), optimizers=fused)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.unused = nn.Linear(8, 12), nn.Linear(2, 2)
        self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(12))

    def forward(self, x):
        gates, choices = self.router(x).softmax(-1).max(-1)
        out = x.new_zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            if (chosen := choices == index).any():
                out[chosen] = expert(x[chosen]) * gates[chosen, None]
        return out


def experts():
    def two(model):
        return [torch.optim.SGD(model.router.parameters(), 0.1, momentum=0.9), *adamw(model.experts)]

    return Workload(Experts(), vectors(), optimizers=two)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.down = nn.Embedding(50, 4), nn.Conv2d(3, 4, 4, 2, 1)
        self.middle = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout2d(0.1), nn.Conv2d(4, 4, 3, padding=1))
        self.up = nn.ConvTranspose2d(4, 3, 4, 2, 1)

    def forward(self, x, t):
        hidden = self.down(x) + self.time(t)[..., None, None]
        return self.up(hidden + self.middle(hidden))


def diffusion():
    def loss(model, batch):
        t, noise = torch.randint(50, (len(batch[0]),), device=batch[0].device), torch.randn_like(batch[0])
        angle = (t / 32).view(-1, 1, 1, 1)
        return F.mse_loss(model(angle.cos() * batch[0] + angle.sin() * noise, t), noise), len(t)

    return Workload(Denoiser(), Augmented(), loss)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.2)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def lstm():
    def loss(model, tokens):
        targets = tokens[:, 1:]
        return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), targets, ignore_index=0), (targets != 0).sum()

    return Workload(Recurrent(), sentences(), loss, padded)


class Looped(nn.Module):
    """Reentrant checkpointing of a shared block gives its parameters several gradients in one backward."""

    def __init__(self, dropout):
        super().__init__()
        self.enter, self.head = nn.Linear(8, 12), nn.Linear(12, 4)
        self.block = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Dropout(dropout))
        self.offsets = nn.ParameterList(torch.randn(3, 4) for _ in range(2))

    def forward(self, x):
        hidden = self.enter(x)
        for _ in range(1 + int(x[0, 0] > 0) * 2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True)
        # Autograd hands both offsets views of one gradient.
        offset = self.offsets[0].view(-1) + self.offsets[1].view(-1)
        return checkpoint(self.head, hidden + offset, use_reentrant=False)


def checkpointed(dropout=0.2):
    return Workload(Looped(dropout), vectors())


def spectral():
    old, new = nn.utils.spectral_norm(nn.Linear(8, 9)), nn.utils.parametrizations.spectral_norm(nn.Linear(9, 4))
    return Workload(nn.Sequential(old, nn.GELU(), new), vectors())


def autocast(dtype):
    return torch.autocast("cpu", dtype)(classify)


def bf16():
    return Workload(mlp().model, vectors(), autocast(torch.bfloat16))


def bf16_weights():
    model = nn.Sequential(nn.Linear(8, 20).bfloat16(), nn.LayerNorm(20), nn.Linear(20, 4).bfloat16())
    return Workload(model, vectors(), lambda model, batch: classify(model, (batch[0].bfloat16(), batch[1])))


def fp16():
    # The first steps overflow, and are skipped.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=2)
    return Workload(mlp().model, vectors(), autocast(torch.float16), scaler=scaler)


def fourier():
    def loss(model, batch):
        return F.cross_entropy(model(torch.fft.fft(batch[0])).abs(), batch[1]), len(batch[1])

    return Workload(nn.Linear(8, 4, dtype=torch.complex64), vectors(), loss)


WORKLOADS = [
    mlp,
    gpt2,
    bert,
    resnet,
    experts,
    diffusion,
    lstm,
    checkpointed,
    spectral,
    bf16,
    bf16_weights,
    fp16,
    fourier,
]
