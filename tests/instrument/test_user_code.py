"""Which files are the user's."""

import pytest

from instep.instrument import user_code

pytestmark = pytest.mark.quick


def test_packages_installed_in_a_target_folder_are_not_the_users(tmp_path, monkeypatch):
    for name, record in {"sympy": "sympy/core/add.py,,\n", "six": "six.py,,\n", "ours": "ours/net.py,,\n"}.items():
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "RECORD").write_text(record)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(user_code.PACKAGES_VARIABLE, "ours")
    files = "sympy/core/add.py", "six.py", "ours/net.py", "train.py", "models/sympy.py"
    assert [each for each in files if user_code.is_user_file(str(tmp_path / each))] == list(files[2:])
