import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader


def whiten(values):
    everyone = accelerator.gather(values)
    return (values - everyone.mean()) / (everyone.std() + 1e-8)


accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(9)
rollouts = [{"state": state, "action": int(state[:3].argmax()), "reward": state[3]} for state in torch.randn(96, 7)]
policy = nn.Sequential(nn.Linear(7, 20), nn.Tanh(), nn.Linear(20, 3))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
loader = DataLoader(rollouts, batch_size=8, shuffle=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=2 * len(loader) // 2)
policy, optimizer, loader, scheduler = accelerator.prepare(policy, optimizer, loader, scheduler)

for epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(policy):
            advantages = whiten(batch["reward"])
            choice = Categorical(logits=policy(batch["state"]))
            loss = -(choice.log_prob(batch["action"]) * advantages).mean() - 0.01 * choice.entropy().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(policy.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
accelerator.end_training()
