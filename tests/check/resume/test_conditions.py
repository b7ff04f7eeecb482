"""Which comparisons are taken to decide a save, and which scripts to look for a checkpoint."""

import textwrap

import pytest

from instep.check.resume.analysis import source
from instep.check.resume.analysis.conditions import Program, follows_progress, seeks_a_checkpoint
from instep.check.resume.events import Compared, Deserialized, Looked
from instep.report.places import Place

pytestmark = pytest.mark.quick

SAVE = "def save():\n    torch.save(state, path)\n"
LOAD = "def load(path):\n    optimizer.load_state_dict(torch.load(path))\n"


@pytest.fixture
def program(tmp_path):
    def written(text):
        (file := tmp_path / "train.py").write_text(f"{text}\noptimizer.step()\n")
        return Program([str(file)])

    return written


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("if step >= due: save()", [True]),
        ("if step not in milestones: pass\nelse: save()", [False]),
        ("def maybe():\n    if step < due: return\n    save()", [False]),
        ("def is_due(): return seen - last > 9\nif not is_due(): pass\nelse: save()", [True]),
        ("is_due = step >= due\nif is_due and path is not None: save()", [True]),
        ("if step % 100 == 0: save()", []),
        ("if step >= due: print(step)", []),
    ],
)
def test_each_comparison_has_the_result_that_leads_to_the_save(program, text, results):
    found = program(SAVE + text).unreached([])
    assert [result for each in found for result in each.comparisons.values()] == results


def test_a_save_that_ran_needs_no_help(program, tmp_path):
    found = program(SAVE + "if step >= due: save()")
    stack = [Place(str(tmp_path / "train.py"), line) for line in (2, 3)]
    assert found.unreached_save([]).line == 2 and not found.unreached(stack) and not found.unreached_save(stack)


def test_the_unreached_save_is_one_that_holds_training_state(program):
    text = "if profiles: pickle.dump(snapshot(), file)\nif saves: pickle.dump(optimizer.state_dict(), file)"
    assert program(text).unreached_save([]).line == 2


def test_a_limit_that_names_the_file_is_known(program):
    [found] = program("if step >= due: torch.save(state, f'{due}.pt')").unreached([])
    assert [side for _, side in found.in_file_name] == [1]


@pytest.mark.parametrize(
    ("text", "looks"),
    [
        ("if os.path.exists(path): optimizer.load_state_dict(torch.load(path))", True),
        ("if path.is_file(): saved = torch.load(path)\nif saved: optimizer.load_state_dict(saved[0])", True),
        ("try: optimizer.load_state_dict(torch.load(path))\nexcept OSError: pass", True),
        ("def newest(): return max(glob('*.pt'))\nif newest(): accelerator.load_state(folder)", True),
        ("if os.path.exists(path): model.load_state_dict(torch.load(path))", False),
        ("if os.path.exists(data): pass\nif args.resume: optimizer.load_state_dict(torch.load(args.resume))", False),
        ("try: optimizer.load_state_dict(torch.load(path))\nexcept OSError: raise", False),
        (f"{LOAD}import json\nif os.path.exists(settings): json.load(file)", False),
        (f"{LOAD}if os.path.exists(path): manager.load(path)", True),
        (f"{LOAD}import train\nif os.path.exists(path): train.load(path)", True),
    ],
)
def test_only_a_look_for_more_than_weights_counts(program, text, looks):
    assert bool(program(text).looks) == looks


def test_a_path_that_exists_is_a_checkpoint_only_if_something_is_loaded():
    assert seeks_a_checkpoint([Looked(exists=True), Looked()]) and not seeks_a_checkpoint([Looked(exists=True)])
    assert seeks_a_checkpoint([Looked(exists=True), Deserialized("last.pt", None)])


@pytest.mark.parametrize(
    ("sides", "limit"),
    [
        ([(1, 500), (2, 500), (3, 500)], 1),
        ([(1, None), (2, None)], 1),  # in a list
        ([(0, 9), (0, 8)], 0),  # counted down
        ([(1, 0), (1, 0)], None),  # a rank
        ([(0.9, 0.1), (0.8, 0.1)], None),  # a loss
        ([(1, 2), (2, 3)], None),
    ],
)
def test_only_a_count_against_a_limit_follows_progress(sides, limit):
    assert follows_progress(Compared("site", each, False) for each in sides) == limit


@pytest.mark.parametrize("start", ["restore()", "state.epoch"])
def test_the_start_of_a_loop_is_followed_into_another_module(tmp_path, start):
    text = """
        def restore():
            saved = torch.load(path)
            state.epoch = saved["epoch"]
            return saved["epoch"]
    """
    (manager := tmp_path / "manager.py").write_text(textwrap.dedent(text))
    name = "first" if start == "restore()" else start
    (script := tmp_path / "train.py").write_text(f"first = {start}\nfor epoch in range({name}, 9): pass\n")
    found = source.restoration_of_start(Place(str(script), 2), Place(str(manager), 3, "Manager.restore"))
    assert (found.file, found.line) == (str(manager), 5 if name == "first" else 4)
