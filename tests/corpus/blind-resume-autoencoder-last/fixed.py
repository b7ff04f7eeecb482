# denoising autoencoder; the cluster requeues this job whenever it is preempted
import os

import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(2)
phase = rng.uniform(0, 2 * np.pi, (192, 1))
signals = torch.tensor(np.sin(phase + rng.uniform(0.2, 0.6, (192, 1)) * np.arange(24)), dtype=torch.float32)

torch.manual_seed(2)
net = nn.Sequential(nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 24))
opt = torch.optim.RMSprop(net.parameters(), lr=5e-3)
sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)

os.makedirs("weights", exist_ok=True)
last = os.path.join("weights", "last.pt")
first_epoch = 0
if os.path.isfile(last):
    ck = torch.load(last)
    net.load_state_dict(ck["net"])
    opt.load_state_dict(ck["opt"])
    sched.load_state_dict(ck["sched"])
    rng.bit_generator.state = ck["numpy"]
    torch.set_rng_state(ck["torch"])
    first_epoch = ck["epoch"]
    print("continuing at epoch", first_epoch)

for ep in range(first_epoch, 6):
    for idx in np.split(rng.permutation(len(signals)), 8):
        clean = signals[idx]
        err = nn.functional.mse_loss(net(clean + 0.3 * torch.randn_like(clean)), clean)
        opt.zero_grad()
        err.backward()
        opt.step()
    sched.step()
    print(ep, err.item())
    ck = dict(net=net.state_dict(), opt=opt.state_dict(), sched=sched.state_dict(), numpy=rng.bit_generator.state, torch=torch.get_rng_state(), epoch=ep + 1)
    torch.save(ck, last + ".writing")
    os.replace(last + ".writing", last)
