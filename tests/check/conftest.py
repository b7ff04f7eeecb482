import pytest
from support.checking import Asker

from instep.check.memory.available import AvailableMemory


@pytest.fixture(scope="package")
def audit():
    """`instep.check` on a script's text, without the scaling question, from one pair of warm parents."""
    asker = Asker()
    yield lambda text, *arguments, **options: asker(text, *arguments, **{"skip": ["scaling"], **options})
    asker.close()


@pytest.fixture
def little_memory(monkeypatch):
    """A check is told that 1 GB is available."""
    monkeypatch.setattr(AvailableMemory, "bytes", lambda self: 10**9)
