class TrainerBase:
    def __init__(self, model, data_loader, optimizer, hooks):
        self.model, self.optimizer, self._hooks = model, optimizer, hooks
        self._data_loader_iter = iter(data_loader)

    def train(self, start_iter, max_iter):
        for self.iter in range(start_iter, max_iter):
            self.run_step()
            for hook in self._hooks:
                hook(self)

    def run_step(self):
        loss_dict = self.model(next(self._data_loader_iter))
        self.optimizer.zero_grad()
        sum(loss_dict.values()).backward()
        self.optimizer.step()
