"""The Python on the library's pages, each run as one script."""

import re
from pathlib import Path

from support.programs import printed

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, ranks, folder):
    """What it prints on every rank, and its model's bits at the end."""
    source = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.DOTALL))
    (folder / "page.py").write_text(source + "print(instep.fingerprint(model))\n")
    (output,) = set(printed(folder / "page.py", ranks, folder))
    return output


def test_the_page_on_exact_prints_the_same_on_any_number_of_ranks(tmp_path):
    alone = run_page("exact.md", 1, tmp_path)
    assert len(set(alone.split())) == 2 and run_page("exact.md", 3, tmp_path) == alone


def test_the_page_on_the_helpers_keeps_the_replicas_equal(tmp_path):
    assert re.fullmatch(r"(\w{16}\n){2}", run_page("library.md", 2, tmp_path))
