"""The Python on the library's pages, each run as one script."""

import contextlib
import io
import os
import re
from pathlib import Path

from support.forked_ranks import agreed
from torch.distributed import TCPStore

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, ranks, folder):
    """What it prints, and its model's bits at the end. The page starts the process group, as under torchrun."""
    source = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.DOTALL))
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def work():
        os.chdir(folder)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(source + "print(instep.fingerprint(model))\ntorch.distributed.barrier()", {"__name__": "__main__"})
        return output.getvalue()

    return agreed(ranks, work, join=False)


def test_the_page_on_exact_prints_the_same_on_any_number_of_ranks(tmp_path):
    alone = run_page("exact.md", 1, tmp_path)
    assert len(set(alone.split())) == 2 and run_page("exact.md", 3, tmp_path) == alone


def test_the_page_on_the_helpers_keeps_the_replicas_equal(tmp_path):
    assert re.fullmatch(r"(\w{16}\n){2}", run_page("library.md", 2, tmp_path))
