import random


class TokenBatchSampler:
    def __init__(self, lengths, max_tokens, rank, world_size):
        self.lengths, self.max_tokens, self.rank, self.world_size = lengths, max_tokens, rank, world_size
        self.epoch = 0

    def batches(self):
        order = list(range(len(self.lengths)))
        random.Random(self.epoch).shuffle(order)
        order = order[self.rank :: self.world_size]
        batches, tokens = [[]], 0
        for index in order:
            if tokens + self.lengths[index] > self.max_tokens:
                batches, tokens = [*batches, []], 0
            batches[-1].append(index)
            tokens += self.lengths[index]
        return batches

    def __iter__(self):
        return iter(self.batches())

    def __len__(self):
        return len(self.batches())
