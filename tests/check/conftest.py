import pytest
from support.checking import Asker


@pytest.fixture(scope="package")
def audit():
    """`instep.check` on a script's text, without the scaling question, from one pair of warm parents."""
    asker = Asker()
    yield lambda text, *arguments, **options: asker(text, *arguments, **{"skip": ["scaling"], **options})
    asker.close()
