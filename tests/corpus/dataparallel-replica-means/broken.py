import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.tags = nn.Linear(16, 5)

    def forward(self, words, labels):
        logits = self.tags(self.encoder(self.embed(words)))
        return F.cross_entropy(logits.view(-1, 5), labels.view(-1))


torch.manual_seed(7)
words = torch.randint(50, (48, 10))
labels = (words % 5).masked_fill(torch.rand(48, 10) < 0.4, -100)
loader = DataLoader(TensorDataset(words, labels), batch_size=12, shuffle=True)

model = Tagger().cuda()
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for epoch in range(2):
    for x, y in loader:
        loss = model(x.cuda(), y.cuda()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
