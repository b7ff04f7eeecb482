"""The line that is named where a script sets a sampler's epoch, or DDP's switch for reducing gradients, wrongly."""

import pytest
from support.scaling_scripts import script

pytestmark = pytest.mark.slow

OTHERS = ["unrepeatable", "rng", "scaling", "resume"]


def blamed(report):
    return [(each.slug, each.locations[0].line) for each in report.errors]


def test_an_epoch_that_is_set_to_one_number(audit):
    made = script("", epochs=3)
    made = made._replace(text=made.text.replace("set_epoch(epoch)", "set_epoch(epoch // 9)  #!"))
    assert blamed(audit(made.text, skip=OTHERS)) == [("same-order", made.line)]


def test_a_switch_that_is_never_turned_on(audit):
    made = script("", "model.require_backward_grad_sync = i < 0  #!\nloss = F.cross_entropy(model(x), y)", epochs=3)
    assert blamed(audit(made.text, skip=OTHERS)) == [("unsynced-step", made.line)]
