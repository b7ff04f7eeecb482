"""A healthy job cannot tell that it is watched."""

import sys

import pytest
from support.guarded_jobs import PRELUDE
from support.launching import INSTEP, TORCHRUN, TWO, Launch

pytestmark = [pytest.mark.not_gpu_like("the mode's own frames would show"), pytest.mark.ci]

HELPER = """
def clean(text):
    return text.lower() if text else ""
def total(values):
    result = 0.0
    for value in values:
        if value > 0:
            result += value
    return result
"""
WITNESS = """
import copy, hashlib, inspect, marshal, threading, types, warnings
import cloudpickle, dill, helper
class Net(nn.Linear):
    def forward(self, x):
        if self.training:
            x = x * 2
        return [each @ self.weight for each in [x]][0]
def outer(scale):
    def inner(x):
        return x * scale if x else 0
    return inner
def show(*values):
    if rank == 0:
        print("seen", *values, flush=True)
net = Net(2, 2)
for step in range(2):
    for function in Net.forward, outer, outer(2), helper.total:
        show(hashlib.sha256(function.__code__.co_code).hexdigest(), function.__code__.co_names)
    show(inspect.getclosurevars(helper.total), types.FunctionType(helper.total.__code__, {})([1, -1]))
show([name for name, _ in inspect.getmembers(sys.modules[__name__], inspect.isfunction)], [*vars(helper)], [*globals()])
show([(os.path.basename(inspect.stack()[at].filename), inspect.stack()[at].lineno) for at in (0, -1)])
show(inspect.getsourcelines(outer))
with warnings.catch_warnings(record=True, action="always") as caught:
    DDP(nn.Linear(1, 1), check_reduction=True)
show([(os.path.basename(each.filename), each.lineno) for each in caught])
if rank == 0:
    torch.save(net, "dill.pt", pickle_module=dill)
    thread = threading.Thread(target=torch.save, args=(Net(2, 2).eval(), "cloudpickle.pt", cloudpickle))
    thread.start()
    thread.join()
dist.barrier()
time.sleep(0.05)
"""
LOAD = """
import sys, torch
sys.modules["instep"] = None
for name in "dill.pt", "cloudpickle.pt":
    model = torch.load(name, weights_only=False)
    assert model(torch.ones(2)).shape == (2,)
    model.eval()
"""
COMPILERS = """
import datasets, numba, numpy, helper
def prepare(row):
    return {"text": helper.clean(row["text"]) if row else ""}
@numba.njit
def largest(values):
    return values.max() if len(values) else 0.0
if rank == 0:
    print("seen", numba.njit(helper.total)(numpy.arange(4.0)), largest(numpy.arange(4.0)))
    print("seen", datasets.Dataset.from_dict({"text": ["A"]}).map(prepare)._fingerprint)
dist.barrier()
time.sleep(0.05)
"""


def seen_beside_torchrun(folder, source, *form):
    (folder / "train.py").write_text(PRELUDE + source)
    (folder / "helper.py").write_text(HELPER)
    launches = [Launch(folder, *launcher, *TWO, *form).wait(0) for launcher in (TORCHRUN, [*INSTEP, "run"])]
    stock, guarded = ([line for line in each.out.splitlines() if line.startswith("seen")] for each in launches)
    assert guarded == stock and "instep" not in launches[1].err.replace(sys.prefix, "")
    return stock


@pytest.mark.parametrize("form", ["train.py", pytest.param("-m train", marks=pytest.mark.slow)])
def test_readers_picklers_and_warnings_get_the_users_own_code(tmp_path, form):
    seen = seen_beside_torchrun(tmp_path, WITNESS, *form.split())
    assert "[('train.py'," in seen[-1]
    Launch(tmp_path, sys.executable, "-c", LOAD).wait(0)


@pytest.mark.slow
def test_compilers_and_cache_keys_get_the_users_own_code(tmp_path):
    assert seen_beside_torchrun(tmp_path, COMPILERS, "train.py")[0] == "seen 6.0 3.0"


@pytest.mark.parametrize("ending", ["", "1 / 0", "def broken("])
def test_a_script_ends_as_under_python_and_its_finalizers_run(tmp_path, ending):
    source = f"""'Its docstring.'
from __future__ import annotations
class Log:
    def __del__(self, print=print):
        if self:
            print("closed")
log = Log()
print(__doc__)
{ending}"""
    (tmp_path / "train.py").write_text(source)
    launchers = [], [*INSTEP, "run", "--"]
    stock, guarded = (Launch(tmp_path, *each, sys.executable, "train.py").wait(bool(ending)) for each in launchers)
    assert guarded.out == stock.out and ("closed" in stock.out or ending == "def broken(")
    assert guarded.err.partition("instep: nothing was checked")[0] == stock.err


def test_a_function_whose_code_was_read_is_still_followed(guarded):
    outcome = guarded("""
    import dill, inspect
    def report(step):
        if step == 2 and rank == 1:
            dist.barrier()
    for step in range(4):
        dill.dumps(report)
        if step >= 0:
            inspect.signature(report)
            report(step)
        dist.all_reduce(torch.ones(1))
    """)
    outcome.assert_blames("split-branch", "if step == 2")
