"""What instep costs when it is called from Python. Name parts to run only those.

check: whole processes, which call `instep.check()` or the pytest fixture, beside the command and one plain torchrun.
compare: `instep.compare` beside one call of each side and `torch.testing.assert_close`, on one thread.
"""

import copy
import os
import sys
from functools import partial

from harness import INSTEP, LOCAL, SCRIPTS, TORCHRUN, execute, figure, in_a_folder, interleave, run_parts, seconds

ROUNDS = int(os.environ.get("ROUNDS", 1))
SAMPLES = 2_000, 200_000
MODELS = {"small": (32, 1, 16, 9), "large": (512, 4, 64, 1)}  # width, layers, tokens and rounds
BATCH = 8


def check(folder):
    for samples in SAMPLES:
        words = [str(SCRIPTS / "classifier.py"), samples, 1]
        (folder / "test_training.py").write_text(f"def test_training(instep_check):\n    instep_check(*{words})\n")
        commands = {
            "torchrun": [*TORCHRUN, *LOCAL, "--nproc-per-node", 2, *words],
            "the command": [*INSTEP, "check", *words],
            "instep.check()": [sys.executable, "-c", f"import instep; assert instep.check(*{words}).ok"],
            "the pytest fixture": [sys.executable, "-m", "pytest", "test_training.py"],
        }
        runs = {name: partial(seconds, partial(execute, command, cwd=folder)) for name, command in commands.items()}
        times = interleave(runs, ROUNDS)
        stock = times.pop("torchrun")
        for name, taken in times.items():
            beside = f"{taken:.2f} s; {taken / times['the command']:.2f}x of the command; torchrun {stock:.2f} s"
            figure(f"{samples:,} samples: {name}, against torchrun", taken / stock, "x", 2, beside)


def compare():
    import torch

    import instep

    def stock(f, g, x, gradients):
        results = [each(x) for each in (f, g)]
        if gradients:
            results = [(y, torch.autograd.grad(y.square().mean(), [*model.parameters()])) for y in results]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

    def ours(f, g, x, gradients, verdict):
        assert instep.compare(f, g, x, gradients=gradients).verdict == verdict

    def sample_by_sample(x):
        return torch.cat([model(each) for each in x.split(1)]) * 3 / 3  # which rounds, whatever the kernels do

    torch.set_num_threads(1)
    torch.manual_seed(0)
    for size, (width, layers, tokens, rounds) in MODELS.items():
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        model, x = torch.nn.TransformerEncoder(layer, layers), torch.randn(BATCH, tokens, width)
        cases = [
            ("identical", copy.deepcopy(model), False),
            ("rounding", sample_by_sample, False),
            ("rounding", sample_by_sample, True),
        ]
        for verdict, other, gradients in cases:
            runs = {"stock": partial(stock, model, other, x, gradients)}
            runs["stock"]()
            runs["ours"] = partial(ours, model, other, x, gradients, verdict)
            times = interleave({name: partial(seconds, run) for name, run in runs.items()}, rounds * ROUNDS)
            title = f"compare, a {size} transformer: {verdict}" + ", with gradients" * gradients
            beside = f"{times['ours']:.3f} s; assert_close {times['stock']:.3f} s"
            figure(title, times["ours"] / times["stock"], "x", beside=beside)


if __name__ == "__main__":
    run_parts({"check": partial(in_a_folder, check), "compare": compare})
