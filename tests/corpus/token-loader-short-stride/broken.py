import numpy as np
import torch


class DataLoaderLite:
    def __init__(self, B, T, process_rank, num_processes, split):
        self.B, self.T, self.process_rank, self.num_processes = B, T, process_rank, num_processes
        self.tokens = torch.tensor(np.random.default_rng(len(split)).integers(96, size=400_000))
        self.reset()

    def reset(self):
        self.current_position = self.B * self.T * self.process_rank

    def next_batch(self):
        B, T = self.B, self.T
        buf = self.tokens[self.current_position : self.current_position + B * T + 1]
        self.current_position += B * T
        if self.current_position + B * T * self.num_processes + 1 > len(self.tokens):
            self.reset()
        return buf[:-1].view(B, T), buf[1:].view(B, T)
