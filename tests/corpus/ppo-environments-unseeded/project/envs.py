import numpy as np


class Walk:
    def reset(self, seed=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed)))
        self.state, self.age = self.np_random.uniform(-1, 1, size=4), 0
        return self.state

    def step(self, action):
        self.state, self.age = self.state + (0.1 if action else -0.1), self.age + 1
        return self.state, -abs(self.state[0])


class VectorEnv:
    def __init__(self, count):
        self.envs = [Walk() for _ in range(count)]

    def reset(self, seed=None):
        return np.stack([env.reset(seed and seed + i) for i, env in enumerate(self.envs)])

    def step(self, actions):
        rewards = [env.step(action)[1] for env, action in zip(self.envs, actions, strict=True)]
        return np.stack([env.reset() if env.age > 20 else env.state for env in self.envs]), np.array(rewards)
