import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def report(accelerator, model, loader):
    if not accelerator.is_main_process:
        return
    hits = []
    for x, y in loader:
        with torch.no_grad():
            hits.append(accelerator.gather_for_metrics(model(x).argmax(1) == y))
    accelerator.print("accuracy", torch.cat(hits).float().mean())


def main():
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    x = torch.randn(64, 7)
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=8)
    model = torch.nn.Linear(7, 2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for _ in range(2):
        for x, y in loader:
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        report(accelerator, model, loader)
    accelerator.end_training()


if __name__ == "__main__":
    main()
