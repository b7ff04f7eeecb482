"""A script that is stopped at any of its saves and run again ends on the bits of one that never stopped."""

import copy
import random
import sys
import warnings

import pytest
import torch
from support.forked_ranks import agreed, on_ranks
from support.scripts_in_memory import run_script

import instep

EPOCHS = 3

# A script is put together from one entry of each table, so that its loops are real statements.
SCRIPT = """
import itertools, random, numpy as np, torch, instep
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler
instep.seed(0)
data, model = TensorDataset(torch.randn(24, 2), torch.randn(24, 1)), torch.nn.Linear(2, 1)
run = instep.Exact(model, shards=2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
parts, scale, start = dict(model=model, optimizer=optimizer, schedule=schedule, run=run), 1.0, 0
def learn(*steps):
    for step in steps:
        for x, y in step:
            run.backward((model(x + torch.randn_like(x)) * scale - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
def save(epoch):
    saves.append((epoch, copy.deepcopy({{name: part.state_dict() for name, part in parts.items()}})))
def load():
    global start
    if saved:
        start = saved[0]
        for name, state in copy.deepcopy(saved[1]).items():
            parts[name].load_state_dict(state)
def shown(items):
    yield from items
def forever(loader):
    while True:
        yield from loader
def main():
    global scale
    {early}
    {setup}
    {loaders}
    {late}
    for epoch in range({first}, {epochs}):
        {top}
        {head}
            learn({steps})
            save(epoch)
        {end}
        schedule.step()
        save(epoch + 1)
with run:
    main()
"""
ONE = "a = run.loader(train, 8, shuffle=True)"
TWO = "a, b = run.loader(train, 8, shuffle=True), run.loader(data, {}, shuffle=True, name='b')"
LOOPS = {  # the loaders, the head of the loop over steps, and its steps
    "plain": (ONE, "for step in a:", "step"),
    "progress bar": (ONE, "for _, step in enumerate(shown(a)):", "step"),
    "sampler": ("a = run.loader(train, 8, sampler=WeightedRandomSampler(range(1, 17), 16))", "for step in a:", "step"),
    "sliced": (ONE, "for step in itertools.islice(a, len(a)):", "step"),
    "zipped": (TWO.format(12), "for step, other in zip(a, b):", "step, other"),
    "zipped and kept": (TWO.format(12), "pairs = zip(a, b)\n        for step, other in pairs:", "step, other"),
    "zipped with a longer": (TWO.format(5), "for step, other in zip(a, b):", "step, other"),
    "zipped with a cycle": (TWO.format(8) + "; cycle = forever(b)", "for step, other in zip(a, cycle):", "step, other"),
    "next of a cycle": (TWO.format(8) + "; cycle = forever(b)", "for step in a:", "step, next(cycle)"),
    "rebuilt": ("pass", "for step in run.loader(train, 8, shuffle=True):", "step"),
    "new dataset": ("pass", "for step in run.loader(Subset(train, range(12)), 8, shuffle=True):", "step"),
    "new dataset in a variable": (
        "pass",
        "part = Subset(train, torch.randperm(16)[:12]); a = run.loader(part, 8, shuffle=True)\n        for step in a:",
        "step",
    ),
    "named": ("pass", "for step in run.loader(Subset(train, range(8 + epoch)), 4, shuffle=True, name='a'):", "step"),
    "listed datasets": (
        "sets = [Subset(train, range(n, n + 12)) for n in range(3)]",
        "for step in run.loader(sets[epoch], 8, shuffle=True):",
        "step",
    ),
}
SETUPS = ["train = Subset(data, range(16))", "train = torch.utils.data.random_split(data, [16, 8])[0]"]
TOPS = {  # with the generator that each draws from
    "pass": None,
    "data.tensors[1].normal_()": "torch",
    "scale = random.uniform(0.5, 1)": "random",
    "scale = np.random.uniform(0.5, 1)": "numpy",
    "instep.seed(epoch); scale = float(torch.rand(()))": None,
}
ENDS = {
    "pass": None,
    "run.map(lambda batch: model(batch[0]), data, 8)": None,
    "list(DataLoader(data, 8))": "torch",
    "random.random()": "random",
}


def execute(source, saved=None):
    names = run_script(source, copy=copy, saved=saved, saves=[])
    return instep.fingerprint(names["model"], names["optimizer"], names["run"].step), names["saves"]


def script(loop, chance):
    """Its text, and the remedies with which a resume of it may be refused."""
    loaders, head, steps = LOOPS[loop]
    top, end, setup = chance.choice(list(TOPS)), chance.choice(list(ENDS)), chance.choice(SETUPS)
    early, late = chance.sample(["load()", "pass"], 2)
    first = chance.choice(["start", "a.epoch"] if loaders.startswith("a") else ["start"])
    blanks = {"top": top, "end": end, "early": early, "late": late, "first": first, "setup": setup}
    source = SCRIPT.format(loaders=loaders, head=head, steps=steps, epochs=EPOCHS, **blanks)
    at_top = {TOPS[top], "torch" if "randperm" in head else None} - {None}
    draws = bool(at_top) or "seed" in top
    remedies = {
        "instep.seed(epoch)": ENDS[end] in at_top,
        "Load the state last": early != "pass" and not loaders.startswith("a") and (draws or "random" in setup),
    }
    return source, [remedy for remedy, applies in remedies.items() if applies]


def resume_everywhere(loop, seeds):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*lr_scheduler.step")
    for seed in seeds:
        source, remedies = script(loop, random.Random(f"{loop} {seed}"))
        expected, saves = execute(source)
        for number, saved in enumerate(saves[:-1]):
            try:
                found, later = execute(source, saved)
            except instep.ExactError as error:
                assert any(remedy in str(error) for remedy in remedies), (number, source)
            else:
                assert found == expected, (number, source)
                if number % 4 == 0 and not remedies:
                    assert execute(source, later[0])[0] == expected, (number, "resumed twice", source)
    return True


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 20), marks=pytest.mark.slow)], ids=["few", "many"])
def test_resuming_at_every_step_and_every_epochs_end(loop, seeds):
    assert agreed(1, resume_everywhere, loop, seeds)


def variant(loop="plain", **blanks):
    usual = dict(zip(("loaders", "head", "steps"), LOOPS[loop], strict=True)) | dict.fromkeys(
        ("top", "end", "early"), "pass"
    )
    return SCRIPT.format(**usual | {"late": "load()", "first": "start", "setup": SETUPS[0], "epochs": EPOCHS} | blanks)


def with_loop(text, **blanks):
    """The script with another loop in the place of that over epochs."""
    source = variant(**blanks)
    return source[: source.index("    for epoch")] + text.strip("\n") + "\nwith run:\n    main()\n"


def test_a_resume_on_other_ranks_repeats_the_draws_of_the_setup_and_of_the_epoch():
    source = variant("zipped", top="data.tensors[1].normal_()", setup=SETUPS[1], early="load()", late="pass")
    expected, saves = on_ranks(2, execute, source)[0]
    assert agreed(3, lambda: [execute(source, saved)[0] for saved in saves[:-1]]) == [expected] * (len(saves) - 1)


AFTER_SAVE = """
    for epoch in range(a.epoch, 3):
        {}
        for step in a:
            learn(step)
        save(0)
        {}
"""
COUNTED = """
    for epoch in range({}, 3):
        scale = random.random()
        for number, step in {}:
            learn(step)
            {}
            if {}:
                break
        schedule.step()
        save(epoch + 1)
"""
OTHER_LOOPS = {
    **{
        f"{tail} after the save, and {top} at the top": AFTER_SAVE.format(top, tail)
        for top, tail in [
            ("instep.seed(epoch); scale = random.random()", "random.random()"),
            ("scale = random.random()", "torch.rand(3), print(end='')"),
            ("list(DataLoader(data, 8))", "torch.rand(3)"),
            ("scale = random.random()", "if epoch > 5 and model: random.random()"),
            ("scale = random.random()", "with instep.RngState.capture(): random.random()"),
        ]
    },
    "steps counted by enumerate": COUNTED.format("start", "enumerate(a, 1)", "save(epoch)", "number == len(a)"),
    "steps counted by a range": COUNTED.format("start", "zip(range(2), a)", "save(epoch)", "False"),
    "a break at each last step": COUNTED.format("start", "enumerate(a)", "pass", "step.position == 1"),
    "a break at each last step, from the loader's epoch": COUNTED.format(
        "a.epoch", "enumerate(a)", "pass", "step.position == 1"
    ),
    **{
        f"steps counted in a variable from {first}": f"""
    for epoch in range(start, 3):
        scale = random.random()
        done = {first}
        for step in a:
            learn(step)
            save(epoch)
            done {change}
            if {test}:
                break
        schedule.step()
        save(epoch + 1)
"""
        for first, change, test in [(0, "+= 1", "done >= len(a)"), ("len(a)", "-= 1", "not done")]
    },
    "a draw before each next of a cycle": """
    steps = forever(a)
    while run.step < 6:
        scale = random.random()
        learn(next(steps))
        save(0)
""",
    "an iterator that is renewed": """
    it = iter(a)
    while run.step < 6:
        scale = random.random()
        try:
            step = next(it)
        except StopIteration:
            schedule.step()
            step = next(it := iter(a))
        learn(step)
        save(0)
""",
    "an iterator for each step": """
    while run.step < 6:
        scale = random.random()
        learn(next(iter(a)))
        save(0)
""",
    "an iterator for each epoch": """
    for epoch in range(a.epoch, 3):
        scale, it = random.random(), iter(a)
        for _ in range(len(a)):
            learn(next(it))
        schedule.step()
        save(0)
""",
    "a few steps at a time": """
    while run.step < 6:
        scale = random.random()
        for step in itertools.islice(a, 1):
            learn(step)
        save(0)
""",
    "a look at a batch first": """
    next(iter(a))
    for epoch in range(a.epoch, 3):
        scale = random.random()
        for step in a:
            learn(step)
            if step.position == 0:
                save(0)
        save(0)
""",
    "draws that only a resume makes": """
    if saved:
        torch.nn.Linear(2, 2), run.map(lambda batch: batch[0], data, 8)
    for epoch in range(a.epoch, 3):
        scale = float(torch.rand(()))
        for step in a:
            learn(step)
            save(0)
""",
    "data that changes with the step": """
    data.tensors[1].fill_(run.step)
    for epoch in range(a.epoch, 3):
        for step in a:
            learn(step)
            data.tensors[1].fill_(run.step)
            save(0)
""",
    "a loader for validation inside": """
    for epoch in range(a.epoch, 3):
        scale = random.random()
        for step in a:
            learn(step)
            for other in b:
                list(other)
            save(0)
""",
    "two loaders in turn": """
    for epoch in range(b.epoch, 3):
        scale = random.random()
        for step in a if a.epoch == epoch else ():
            learn(step)
            save(0)
        for step in b:
            learn(step)
            save(0)
""",
    "two datasets in turn, with loaders built each time": """
    sets = [train, Subset(data, range(8, 24))]
    for epoch in range(start, 3):
        for each in sets:
            for step in run.loader(each, 8, shuffle=True):
                learn(step)
        save(epoch + 1)
""",
}


@pytest.mark.parametrize("loop", OTHER_LOOPS)
def test_loops_of_other_shapes(loop):
    def work():
        source = with_loop(OTHER_LOOPS[loop], loaders=TWO.format(12))
        expected, saves = execute(source)
        return [number for number, saved in enumerate(saves[:-1]) if execute(source, saved)[0] != expected]

    assert agreed(1, work) == []


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_save_after_a_break_repeats_the_top_of_its_epoch(stop):
    loop = """
    for epoch in range(a.epoch, 3):
        scale = random.random()
        for step in a:
            learn(step)
            if run.step == {}:
                break
        else:
            schedule.step()
            continue
        return save(0)
"""

    def work():
        whole = with_loop(loop.format(None))
        return execute(whole, execute(with_loop(loop.format(stop)))[1][0])[0] == execute(whole)[0]

    assert agreed(1, work)


OWN_GENERATOR = """
    for epoch in range(a.epoch, 3):
        {}
        scale = rng.random()
        for step in a:
            learn(step)
            save(0)
        save(0)
"""


def test_a_generator_that_is_made_from_the_epoch_or_serves_a_data_loader_needs_no_saving():
    def work():
        loop = OWN_GENERATOR.format("rng = random.Random(epoch); list(tests)")
        source = with_loop(loop, loaders=f"{ONE}; own = torch.Generator(); tests = DataLoader(data, generator=own)")
        expected, saves = execute(source)
        return {execute(source, saved)[0] for saved in saves} == {expected}

    assert agreed(1, work)


REFUSED = {  # the loop, which save is loaded, and the cause
    "a loader that had ended": (
        """
    for epoch in range(b.epoch, 2):
        for step in a:
            learn(step)
        for step in b:
            learn(step)
            save(0)
""",
        0,
        "Skip a loop that had ended",
    ),
    "half a pair": (
        """
    for step, other in zip(a, b):
        learn(step)
        save(0)
        learn(other)
""",
        0,
        "one zipped loader",
    ),
    "steps read ahead": (
        """
    for step in list(a):
        learn(step)
        save(0)
""",
        0,
        "read ahead",
    ),
    "data from the weights": (
        """
    for epoch in range(a.epoch, 2):
        data.tensors[1].copy_(model(data.tensors[0]).detach())
        for step in a:
            learn(step)
            save(0)
""",
        0,
        "is not what it was",
    ),
    "draws at both ends of an epoch": (
        """
    for epoch in range(a.epoch, 2):
        scale = random.random()
        for step in a:
            learn(step)
            save(0)
        random.random()
""",
        2,
        "global generator of random",
    ),
    **{
        f"a generator of its own, save {number}": (OWN_GENERATOR.format("pass"), number, "own generator `main.rng`")
        for number in (2, 3, 5)
    },
    "a break at the last step, and a save that may be the last": (
        """
    for epoch in range(start, 3):
        for step in a:
            learn(step)
            if step.position == 1:
                break
        schedule.step()
        save(epoch + 1)
        if schedule.get_last_lr() == [0]:
            break
""",
        0,
        "after a `break` at the last step",
    ),
    **{
        f"{tail} after the save": (AFTER_SAVE.format(top, tail), 0, "does not run that line")
        for top, tail in [
            ("scale = random.random()", "random.shuffle([1, 2, 3])"),
            ("scale = np.random.rand()", "run.map(lambda batch: batch[0], data, 8)"),
            ("scale = float(torch.rand(()))", "[x for x, _ in DataLoader(data, 8)]"),
            ("pass", "scale = random.random()"),
        ]
    },
    "a draw for the next step after the save": (
        """
    for epoch in range(a.epoch, 2):
        for step in a:
            learn(step)
            save(0)
            scale = np.random.uniform(0.5, 1)
""",
        0,
        "the loss depends on that",
    ),
    **{
        f"a draw of the setup after the load, save {number}": (
            """
    shift = torch.rand(())
    for epoch in range(start, 3):
        scale = shift + torch.rand(())
        for step in a:
            learn(step)
        save(epoch + 1)
""",
            number,
            "Load the state last",
        )
        for number in (0, 1)
    },
    "a dataset for each stage": (
        """
    for stage in range(start, 2):
        loader = run.loader(Subset(data, range(stage, stage + 8)), 8)
        for epoch in range(2):
            for step in loader:
                learn(step)
            save(stage)
""",
        2,
        "a name= of its own",
    ),
    "a dataset that a function replaces": (
        """
    holder = {"set": train}
    for epoch in range(start, 3):
        holder.update(set=Subset(data, range(16)))
        for step in run.loader(holder["set"], 8, shuffle=True):
            learn(step)
        save(epoch + 1)
""",
        0,
        "a fixed name=",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_resume_that_cannot_be_exact_is_refused_unless_the_script_insists(case):
    loop, number, cause = REFUSED[case]

    def work():
        source = with_loop(loop, loaders=TWO.format(12), early="rng = random.Random(0)")
        saved = execute(source)[1][number]
        with pytest.raises(instep.ExactError, match=cause):
            execute(source, saved)
        lenient = source.replace("load_state_dict(state)", "load_state_dict(state, *[False] * (name == 'run'))")
        with pytest.warns(UserWarning, match=cause):
            execute(lenient, saved)

    on_ranks(1, work)


def second_epoch(before="pass", top="pass", dataset="train", body="pass"):
    """A script that ends after the epoch in which it is resumed, or after the following one."""
    loop = f"""
    draw = eval("lambda: random.uniform(0.5, 1)")  # without a source, as a library's
    holder = dict(set=train, lazy=None, steps=0)
    def replace(): holder.update(set=Subset(data, range(16)))
    def build(): holder.update(lazy=holder["lazy"] or Subset(data, range(16)))
    {before}
    for epoch in range(start, 2):
        {top}
        for step in run.loader({dataset}, 8, shuffle=True):
            learn(step)
            if epoch == 0: save(epoch)
            {body}
        if epoch == 0: save(epoch + 1)
"""
    return with_loop(loop, loaders="pass")


COUNTING = {
    "top": "scale = random.random(); holder.update(steps=0)",
    "body": "holder['steps'] += 1\n            if holder['steps'] == 2: break",
}
COUNTING_APART = {
    "before": "def reset(): holder['steps'] = 0\n    def is_done(): holder['steps'] += 1; return holder['steps'] == 2",
    "top": "scale = random.random(); reset()",
    "body": "if is_done(): break",
}
FIRST_USE = "if scale == 1: scale = {}()"
LAST_EPOCH = {  # the script, which save is loaded, and what is raised
    "a library's draw in the setup": (second_epoch("scale = draw()"), 2, instep.ExactError, "Load the state last"),
    "and at the top": (second_epoch("low = draw()", "scale = low + draw()"), 2, instep.ExactError, "state last"),
    "only at the top": (second_epoch(top="scale = draw()"), 2, None, ""),
    "before a seeding": (second_epoch("draw()", "instep.seed(epoch); draw()"), 2, UserWarning, "state last"),
    "a draw on first use": (
        second_epoch(top=FIRST_USE.format("random.random")),
        2,
        instep.ExactError,
        "`scale` on first",
    ),
    "a library's on first use": (second_epoch(top=FIRST_USE.format("draw")), 2, UserWarning, "state last"),
    "a draw by a setting": (second_epoch("on = True", "if on: scale = random.random()"), 2, None, ""),
    "a draw by the epoch": (second_epoch(top="if epoch < 5: scale = random.random()"), 2, None, ""),
    "a draw in the first": (
        second_epoch(top="if epoch == start: scale = random.random()"),
        2,
        UserWarning,
        "state last",
    ),
    "steps counted by functions": (second_epoch(**COUNTING_APART), 0, UserWarning, "may count the steps"),
    "a replaced dataset": (second_epoch(top="replace()", dataset="holder['set']"), 2, instep.ExactError, "fixed name="),
    "one replaced in the setup": (second_epoch("replace()", dataset="holder['set']"), 2, None, ""),
    "one made on first use": (second_epoch(top="build()", dataset="holder['lazy']"), 2, UserWarning, "fixed name="),
    "steps counted in an object": (second_epoch(**COUNTING), 0, UserWarning, "may count the steps"),
    "a break for another reason": (second_epoch(top="scale = draw()", body="if run.step > 9: break"), 0, None, ""),
}


@pytest.mark.parametrize("case", LAST_EPOCH)
def test_a_resume_is_not_silent_if_the_run_ends_before_another_epoch(case):
    source, number, raised, words = LAST_EPOCH[case]

    def work():
        warnings.simplefilter("error", UserWarning)
        expected, saves = execute(source)
        if raised:
            with pytest.raises(raised, match=words):
                execute(source, saves[number])
        else:
            assert execute(source, saves[number])[0] == expected
        assert sys.gettrace() is None

    on_ranks(1, work)


def test_a_debugger_keeps_its_trace_function_and_the_resume_says_what_it_could_not_check():
    def work():
        source = second_epoch(top="scale = draw()")
        expected, saves = execute(source)
        sys.settrace(debugger := lambda *_: None)
        with pytest.warns(UserWarning, match="Load the state last"):
            assert execute(source, saves[2])[0] == expected
        assert sys.gettrace() is debugger

    on_ranks(1, work)


def test_a_script_that_draws_nothing_between_steps_stores_no_generator():
    saves = agreed(1, lambda: [state["run"] for _, state in execute(variant())[1]])
    assert max(len(state["loaders"]) for state in saves) < 250 and not any(map(torch.is_tensor, saves[0].values()))
