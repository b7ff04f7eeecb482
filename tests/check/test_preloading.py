"""Which imports a warm parent makes for a script."""

import pytest

from instep.check.job import CheckJob
from instep.check.launch import preloading

pytestmark = pytest.mark.quick

GUARD = "if __name__ == '__main__':\n"


def preloaded(folder, files, **environment):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return preloading.statements(CheckJob(program="train.py", folder=str(folder), environment=environment))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"def main():\n    import torch\n{GUARD}    main()", ["import torch"]),
        (f"{GUARD}    import torch", ["import torch"]),
        ("USAGE = 'show the environment'\nimport torch", ["import torch"]),
        (f"def main():\n    import torch\n{GUARD}    os.environ['A'] = '1'\n    main()", []),
        ("def train():\n    import torch\ndef main():\n    os.environ['A'] = '1'\n    train()", []),
        (f"def prepare():\n    os.environ['A'] = '1'\n{GUARD}    prepare()\n    import torch", []),
    ],
)
def test_an_import_that_is_put_off_is_made_unless_the_environment_may_change_first(tmp_path, script, expected):
    assert preloaded(tmp_path, {"train.py": script}) == expected


@pytest.mark.parametrize(("package", "expected"), [("", ["import torch"]), ("os.environ['A'] = '1'\nimport sys", [])])
def test_the_users_package_is_followed_on_the_import_path(tmp_path, package, expected):
    files = {"train.py": "from own.loop import run", "src/own/__init__.py": package, "src/own/loop.py": "import torch"}
    assert preloaded(tmp_path, files, PYTHONPATH="src") == expected


@pytest.mark.parametrize(
    ("program", "module", "arguments", "added"),
    [
        ("recipes.train", True, ("--steps", "3"), ("recipes",)),
        ("recipes.py", False, (), ()),
        ("trl.scripts.sft", True, (), ()),
        ("coverage", True, ("run", "train.py"), ()),
    ],
)
def test_the_program_that_runs_as_a_module_is_the_users(program, module, arguments, added):
    job = CheckJob(program=program, module=module, arguments=arguments, packages=("listed",))
    assert preloading.users_packages(job) == ("listed", *added)
