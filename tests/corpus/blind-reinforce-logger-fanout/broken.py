"""REINFORCE fine-tuning of a tiny token policy, with pluggable loggers."""
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader


class Logger:
    def __init__(self, accelerator):
        self.accelerator = accelerator

    @contextmanager
    def exclusive(self):
        self.accelerator.wait_for_everyone()
        yield self.accelerator.is_main_process
        self.accelerator.wait_for_everyone()


class ConsoleLogger(Logger):
    def write(self, row):
        with self.exclusive() as writer:
            if writer:
                print(" | ".join(f"{key} {value:.3g}" for key, value in row.items()))


class Agent:
    def __init__(self, accelerator, loggers):
        self.accelerator, self.loggers = accelerator, loggers
        actor = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 12))
        self.actor, self.optimizer = accelerator.prepare(actor, torch.optim.Adam(actor.parameters(), lr=0.01))
        self.scores = []

    def learn(self, prompts):
        policy = torch.distributions.Categorical(logits=self.actor(prompts))
        actions = policy.sample()
        rewards = (actions == (prompts + 1) % 12).float()
        self.optimizer.zero_grad()
        self.accelerator.backward(-((rewards - 0.1) * policy.log_prob(actions)).mean())
        self.optimizer.step()
        self.scores.append(self.accelerator.reduce(rewards.mean(), "mean").item())

    def report(self):
        recent = self.scores[-5:]
        for logger in self.loggers:
            logger.write({"step": len(self.scores), "reward": sum(recent) / len(recent)})


def finetune(epochs=2, report_every=5):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(11)
    prompts = torch.randint(0, 12, (128, 8))
    agent = Agent(accelerator, [ConsoleLogger(accelerator)])
    loader = accelerator.prepare(DataLoader(prompts, batch_size=8, shuffle=False))
    set_seed(12, device_specific=True)
    step = 0
    for _ in range(epochs):
        for batch in loader:
            agent.learn(batch)
            step += 1
            if step % report_every == 0 and accelerator.is_main_process:
                agent.report()
    accelerator.end_training()


if __name__ == "__main__":
    finetune()
