import math
import sys

import torch
import torch.nn.functional as F
import utils


def train_one_epoch(model, data_loader, optimizer, scaler, epoch):
    model.train()
    logger = utils.MetricLogger()
    for samples, targets in logger.log_every(data_loader, 10, f"Epoch: [{epoch}]"):
        samples, targets = samples.cuda(non_blocking=True), targets.cuda(non_blocking=True)
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(samples), targets, label_smoothing=0.1)
        if not math.isfinite(loss.item()):
            sys.exit(1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        logger.update(loss=loss.item())
    return logger.synchronize_between_processes()


@torch.no_grad()
def evaluate(data_loader, model):
    model.eval()
    logger = utils.MetricLogger()
    for images, target in logger.log_every(data_loader, 10, "Test:"):
        output = model(images.cuda())
        logger.update(n=len(images), acc1=(output.argmax(1) == target.cuda()).float().mean())
    return logger.synchronize_between_processes()
