import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CONFIG = {"users": 37, "items": 60, "embedding_size": 12, "epochs": 3, "train_batch_size": 64, "eval_batch_size": 8, "seed": 2020}


def leave_one_out(config):
    history = torch.rand(config["users"], config["items"]).argsort(1)[:, :9]
    users = torch.arange(config["users"])
    return TensorDataset(users.repeat_interleave(8), history[:, :8].flatten()), TensorDataset(users, history[:, 8])


class BPR(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.user_embedding = nn.Embedding(config["users"], config["embedding_size"])
        self.item_embedding = nn.Embedding(config["items"], config["embedding_size"])

    def forward(self, user, positive, negative):
        margin = self.user_embedding(user) * (self.item_embedding(positive) - self.item_embedding(negative))
        return -F.logsigmoid(margin.sum(1)).mean()

    def score_all(self, user):
        return self.user_embedding(user) @ self.item_embedding.weight.T


class Trainer:
    def __init__(self, config, model):
        self.config = config
        self.model = DistributedDataParallel(model)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @torch.no_grad()
    def evaluate(self, data):
        self.model.eval()
        sampler = range(dist.get_rank(), len(data), dist.get_world_size())
        totals = torch.zeros(2, dtype=torch.float64)
        for user, item in DataLoader(data, self.config["eval_batch_size"], sampler=sampler):
            scores = self.model.module.score_all(user)
            place = (scores >= scores.gather(1, item[:, None])).sum(1)
            totals[0] += (1 / place).sum()
            totals[1] += len(user)
        dist.all_reduce(totals)
        return {"mrr": round((totals[0] / totals[1]).item(), 5), "users": int(totals[1])}

    def fit(self, train_data, valid_data):
        sampler = DistributedSampler(train_data, seed=self.config["seed"])
        loader = DataLoader(train_data, self.config["train_batch_size"] // dist.get_world_size(), sampler=sampler)
        for epoch in range(self.config["epochs"]):
            sampler.set_epoch(epoch)
            self.model.train()
            for user, item in loader:
                self.optimizer.zero_grad()
                self.model(user, item, torch.randint_like(item, self.config["items"])).backward()
                self.optimizer.step()
            result = self.evaluate(valid_data)
            if dist.get_rank() == 0:
                print(f"epoch {epoch} valid result: {result}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(CONFIG["seed"])
    splits = leave_one_out(CONFIG)
    trainer = Trainer(CONFIG, BPR(CONFIG))
    torch.manual_seed(CONFIG["seed"] + 1 + dist.get_rank())
    trainer.fit(*splits)
    dist.destroy_process_group()
