"""Generates a project of a given size, with about as many branches and loops to a line as model libraries have."""

import random

MODULE_LINES = 500
STATEMENTS = [
    "hidden = self.{a}(hidden) * self.config.{b} + {n}",
    "{a} = torch.cat([hidden[..., :{n}], -hidden[..., {n}:]], dim=-1)",
    "{a}, {b} = self.{a}(\n    hidden,\n    mask=mask,\n    scale=options.get('{b}', {n}),\n)",
    "# The {a} must come before the {b}.\nhidden = hidden.view(-1, {n}).transpose(0, 1).contiguous()",
    "\n{b} = nn.functional.softmax(hidden / {n}, dim=-1).to(hidden.dtype)",
    "self.{a} = nn.Linear(self.config.{b}, {n}, bias=False)",
    "if mask is not None and self.{a} > {n}:\n    hidden = hidden + mask[:, :{n}]\nelse:\n    hidden = {b}(hidden)",
    "if '{a}' not in options:\n    raise ValueError(f'{a} is missing from {{sorted(options)}}')",
    "{a} = options['{a}'] if '{a}' in options else self.config.{b}",
]
RARER_STATEMENTS = [
    "for index, layer in enumerate(self.{a}):\n    if index % {n}:\n        continue\n    hidden = layer(hidden)",
    "{a} = [each.mean() for each in self.{b} if each.ndim > 1]",
    "try:\n    hidden = options['{a}'](hidden)\nexcept KeyError:\n    self.{b} += 1",
    "with torch.no_grad():\n    self.{a}.mul_(0.{n})",
]
WORDS = ["query", "key", "value", "gate", "norm", "cache", "router", "expert", "position", "window", "scale", "output"]
METHOD = '''
    def {a}_{n}(self, hidden: torch.Tensor, mask: torch.Tensor | None = None, **options) -> torch.Tensor:
        """Apply the {a} to the {b}.

        Returns a tensor of the same shape.
        """'''
SCRIPT = """\
import importlib
import time

import torch
import torch.distributed as dist

for number in range({modules}):
    importlib.import_module(f"project.module_{{number}}")
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(4)).sum().backward()
optimizer.step()
del model
dist.destroy_process_group()
time.sleep(0.02)  # without this, gloo's threads sometimes abort a process that is ending
"""


def module_text(choices):
    def lines_of(template):
        a, b = choices.sample(WORDS, 2)
        return template.format(a=a, b=b, n=choices.randrange(2, 1000)).split("\n")

    lines = ["import torch", "from torch import nn"]
    while len(lines) < MODULE_LINES:
        lines += ["", "", f"class Layer{len(lines)}(nn.Module):"]
        for _ in range(3):
            lines += lines_of(METHOD)
            for template in choices.choices(4 * STATEMENTS + RARER_STATEMENTS, k=choices.randrange(1, 12)):
                lines += [f"        {line}" for line in lines_of(template)]
            lines.append("        return hidden")
    return "\n".join([*lines, ""])


def write(folder, lines):
    """Returns the path of a training script that imports all of it."""
    choices, modules = random.Random(0), 0
    (folder / "project").mkdir(parents=True)
    (folder / "project/__init__.py").touch()
    while lines > 0:
        (folder / f"project/module_{modules}.py").write_text(text := module_text(choices))
        lines, modules = lines - text.count("\n"), modules + 1
    (folder / "train.py").write_text(SCRIPT.format(modules=modules))
    return folder / "train.py"
