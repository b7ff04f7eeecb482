from pathlib import Path

import pytest

from instep.check import events
from instep.check.launch.plan import Variation
from instep.check.launch.supervisor import Launch, output_path
from instep.check.launch_events import ProcessEvents, Run
from instep.check.scale_down.fallback import ScaleDownChoice

pytestmark = pytest.mark.quick

MODEL = events.ScaledDown("Llama", "llama", "LlamaConfig", "0", 7_000_000_000, 300_000, (("layers", 32, 2),))


@pytest.fixture
def settle(tmp_path):
    """`script(settings)` gives the line at which it crashes, if any, or an event that ends it."""

    def run(script):
        choice = ScaleDownChoice(full_size=False)
        output_path(tmp_path, 0).touch()
        for _ in range(20):
            outcome = script(choice.settings)
            launch = Launch(Path(tmp_path), Variation(), statuses=[0])
            if isinstance(outcome, int):
                launch.ending, launch.statuses = "crashed", [1]
                outcome = events.Crashed("IndexError: no", f'  File "train.py", line {outcome}, in f\nIndexError: no')
            launch.run = Run([ProcessEvents("0", [MODEL, *filter(None, [outcome])])], [])
            if not choice.revise(launch):
                return choice, launch
        pytest.fail("it does not settle")

    return run


def test_only_what_the_script_needs_is_put_back(settle):
    def script(settings):
        return 5 if "layers" not in settings.kept else 9 if "vocabulary" not in settings.kept else None

    choice, launch = settle(script)
    assert choice.settings.kept == {"layers", "vocabulary"} and not choice.settings.early
    assert not choice.doubt(launch)
    assert "kept its layers, since the script crashed with IndexError" in choice.remarks(launch)[0]


def test_a_layer_made_before_the_model_costs_no_size(settle):
    choice, _ = settle(lambda settings: None if settings.early else 5)
    assert choice.settings.early == (MODEL,) and not choice.settings.kept


def test_a_crash_at_full_size_too_is_the_scripts(settle):
    choice, launch = settle(lambda settings: 5)
    assert launch.ending == "crashed" and not choice.doubt(launch) and not choice.settings.kept


def test_a_crash_that_cannot_be_tried_at_full_size_is_not_blamed_on_the_script(settle):
    choice, launch = settle(lambda settings: events.Stopped("size") if "widths" in settings.kept else 5)
    assert "scaled down, which may be why" in choice.doubt(launch)
