import pytest
from support.checking import Asker


@pytest.fixture(scope="package")
def ask():
    """`instep.check` on a script's text, with the scaling question only, from one pair of warm parents."""
    asker = Asker()
    yield asker
    asker.close()
