"""Where a loader's dataset was made."""

import pytest

from instep.check.probes.datasets import DatasetProbe


def test_a_hugging_face_dataset_keeps_the_line_that_chose_its_rows():
    datasets = pytest.importorskip("datasets")
    with DatasetProbe() as probe:
        whole = datasets.Dataset.from_dict({"x": [*range(8)], "y": [0] * 8})
        parts = whole.train_test_split(2, seed=0)
        prepared = parts.map(lambda row: {"x": row["x"] + 1}).remove_columns("y").shuffle(0)
        assert "from_dict" in probe.made_at(whole.with_format("torch"))[0].source
        assert "train_test_split" in probe.made_at(prepared["test"])[0].source
