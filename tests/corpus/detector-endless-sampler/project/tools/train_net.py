import os
import sys
from types import SimpleNamespace as CN

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, os.path.join(os.path.dirname(__file__), ".."))
from det import comm
from det.data import build_train_loader
from det.engine import TrainerBase


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(144, 4)

    def forward(self, batched_inputs):
        device = self.head.weight.device
        images = torch.stack([x["image"].to(device) for x in batched_inputs])
        boxes = torch.stack([x["box"].to(device) for x in batched_inputs])
        return {"loss_box": nn.functional.smooth_l1_loss(self.head(self.backbone(images)), boxes)}


def main(opts):
    cfg = CN(SEED=7, SOLVER=CN(MAX_ITER=100, IMS_PER_BATCH=16, BASE_LR=0.02))
    for opt in opts:
        key, value = opt.split("=")
        setattr(cfg.SOLVER, key.split(".")[1], int(value))
    dist.init_process_group("NCCL")
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    np.random.seed(cfg.SEED + comm.get_rank())
    torch.manual_seed(cfg.SEED + comm.get_rank())
    model = nn.parallel.DistributedDataParallel(Detector().cuda(), device_ids=[local_rank], broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), cfg.SOLVER.BASE_LR, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [60000, 80000])
    TrainerBase(model, build_train_loader(cfg), optimizer, [lambda _: scheduler.step()]).train(0, cfg.SOLVER.MAX_ITER)


if __name__ == "__main__":
    main(sys.argv[1:])
