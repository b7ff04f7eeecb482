"""The rules of `resume`, on built records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.check_records import RankBuilder

from instep.check.analysis.rank_trace import LoaderPass
from instep.check.events import LoaderInfo, Origin, PassBegan, RandomDraw
from instep.check.resume import events
from instep.check.resume.analysis import batches, noise, saves, signs, source, state
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.analysis.records import TrainingRecord, TrainStep
from instep.check.resume.checkpoints import Checkpoint
from instep.check.resume.events import ScriptVariable, StatePiece
from instep.check.sandbox.saved_files import SavedFiles
from instep.report.places import Place

pytestmark = pytest.mark.quick

SEEDING, DROPOUT = Place("train.py", 3), Place("train.py", 9)


def step(number, batch=None, draw=None, weights=None, **pieces):
    """The step of an unbroken run that has this number, but for what is given."""
    number_of = {"batch": batch, "draw": draw, "weights": weights}
    batch, draw, weights = (number if each is None else each for each in number_of.values())
    known = {
        ("weights", "0"): StatePiece("weights", "0", {"weight": weights}, likeness=weights),
        ("optimizer", "0"): StatePiece("optimizer", "0", pieces.get("optimizer", {"exp_avg": number})),
    }
    if "module" in pieces:
        known["module", "other"] = StatePiece(
            "module", "other", {"weight": pieces["module"]}, likeness=pieces["module"]
        )
    drawn = RandomDraw("torch", "bernoulli_", DROPOUT, draw, (4,), Origin((SEEDING,), True), "forward", None, False)
    draws = {(DROPOUT, "torch", "bernoulli_"): [drawn]}
    return TrainStep(known, inputs=[batch], rows=[[batch]], losses=[weights + batch + draw], draws=draws)


def pair(resumed, unbroken=step, at=8):
    return Pair.align(
        TrainingRecord({0: [*map(unbroken, range(20))]}), TrainingRecord({0: [*map(resumed, range(at, 20))]}), at
    )


@given(st.integers(1, 17), st.integers(0, 2))
def test_an_exact_resume_is_aligned_by_its_weights_and_has_no_finding(at, lag):
    found = Pair.align(
        TrainingRecord({0: [*map(step, range(20))]}), TrainingRecord({0: [*map(step, range(at, 20))]}), at + lag
    )
    assert found.at == at and found.trains_alike and batches.judge(found) == batches.Position()
    assert not (state.lost_weights(found) or state.lost_at_the_start(found))
    assert not (noise.other_draw(found) or noise.replayed(found))


@pytest.mark.parametrize("at", [3, 6, 8])
def test_a_resumed_run_has_the_epochs_of_the_run_that_it_continues(at):
    def record(first):
        loops = ([events.LoopPosition(None, number // 6, 1 - number // 6)] for number in range(first, 12))
        return TrainingRecord({0: [TrainStep(loops=each) for each in loops]})

    assert record(at).after(record(0), at).epoch_starts == [0, 6]


def test_a_micro_batch_that_the_first_step_computes_again_is_no_difference():
    def verifying(number):
        made = step(number)
        for items in (made.inputs, made.rows, made.losses, *made.draws.values()) if number == 8 else ():
            items *= 2
        return made

    found = pair(verifying)
    assert found.trains_alike and batches.judge(found) == batches.Position() and not noise.other_draw(found)


def test_weights_that_start_again_are_compared_at_the_step_of_the_save():
    found = state.lost_weights(pair(lambda number: step(number, weights=number - 8 and 100 + number)))
    assert found.step == 8 and "their initial values" in found.message


def test_an_empty_optimizer_is_named():
    [found] = state.lost_at_the_start(pair(lambda n: step(n, weights=n if n == 8 else 100 + n, optimizer={})))
    assert found.slug == "optimizer-lost" and "has lost `exp_avg`" in found.message


def test_an_average_must_be_restored_but_a_copy_need_not_be():
    average = pair(lambda n: step(n, module=500 + n), lambda n: step(n, module=100 + n))
    assert [each.slug for each in state.lost_at_the_start(average)] == ["state-lost"]
    copy = pair(lambda n: step(n, module=0), lambda n: step(n, module=n - n % 6))
    assert not state.lost_at_the_start(copy)


@pytest.mark.parametrize(
    ("shift", "slug", "words"),
    [
        (-4, "batches-replayed", "steps 9-12 repeat the batches of steps 5-8"),
        (2, "batches-skipped", "the batches of steps 9-10 are never trained on"),
    ],
)
def test_a_shifted_position_says_which_batches(shift, slug, words):
    found = batches.judge(pair(lambda number: step(number, batch=number + shift))).finding
    assert found.slug == slug and words in found.message


@pytest.mark.parametrize(("owner", "lines"), [("Packed", [4, 6]), ("Plain", [])])
@pytest.mark.parametrize("is_stream", [True, False])
def test_a_lost_position_is_looked_for_where_the_stream_or_sampler_saves_it(tmp_path, owner, lines, is_stream):
    (script := tmp_path / "train.py").write_text(
        "class Packed:\n"
        "    def state_dict(self):\n"
        "        'The position.'\n"
        "        return {'cursor': self.cursor}\n"
        "    def load_state_dict(self, state):\n"
        "        self.cursor = state['cursor']\n"
        "class Plain: ...\n"
    )
    place, rank = Place(str(script), 1, f"{owner}.__iter__"), RankBuilder(0, 1, [[0]])
    rank.loader(8, **{"stream_place": place} if is_stream else {"sampler_classes": (owner,)})
    loader = replace(next(each for each in rank.events if isinstance(each, LoaderInfo)), stack=(place,))
    found = pair(step)
    found.start.resumed.source = LoaderPass(0, loader, PassBegan(0, 0, None), 0)
    assert [each.line for each in batches.saved_position(found)] == lines


def test_workers_that_take_turns_in_another_order_do_no_harm():
    position = batches.judge(pair(lambda number: step(number, batch=number ^ 1)))
    assert position.is_harmless and not position.finding


def test_draws_are_an_error_only_if_they_were_made_before():
    assert noise.replayed(pair(lambda number: step(number, draw=number - 8))).locations[0].line == SEEDING.line
    fresh = pair(lambda number: step(number, draw=100 + number))
    assert noise.other_draw(fresh) and not noise.replayed(fresh)


@pytest.mark.parametrize(("every", "is_training"), [(1, True), (3, False)])
def test_replayed_rollouts_are_an_error_but_not_an_evaluations_samples(every, is_training):
    def sampling(number, drawn):
        made = step(number)
        rollout = RandomDraw(
            "torch", "multinomial", DROPOUT, drawn, (4, 1), Origin((SEEDING,), True), "no_grad", None, False
        )
        made.draws = {} if number % every else {(DROPOUT, "torch", "multinomial"): [rollout]}
        return made

    found = pair(lambda number: sampling(number, number - 9), lambda number: sampling(number, number), at=9)
    assert bool(noise.replayed(found)) == is_training


def test_data_that_a_fresh_seed_repeats_is_blamed_on_the_seeding():
    def drawing_data(number, drawn):
        made = step(number, batch=drawn, draw=drawn)
        made.draws = {site: [replace(each, during="other") for each in draws] for site, draws in made.draws.items()}
        return made

    position = batches.judge(pair(lambda n: drawing_data(n, n - 8), lambda n: drawing_data(n, n)))
    assert position.has_cause and position.finding.locations[0].line == SEEDING.line


def test_a_stream_that_always_repeats_is_not_the_resumes_fault():
    assert not noise.replayed(pair(lambda n: step(n, draw=n % 3), lambda n: step(n, draw=n % 3)))


@pytest.mark.parametrize(("newest", "is_found"), [("/out/step-10.pt", True), ("/out/step-9.pt", False)])
def test_an_older_checkpoint_is_blamed_only_where_its_name_sorts_last(newest, is_found):
    found = pair(step)
    found.resumed.recorded.append(events.Read("/out/step-8.pt", None))
    assert bool(saves.older_checkpoint(found, 10, [newest])) == is_found


@pytest.mark.parametrize(
    ("text", "decides"),
    [
        ("if score > best:\n    best = score\n    save()", True),
        ("if score < best - 0.1:\n    best = score\nelse:\n    waited += 1", True),
        ("is_best = score > best\nbest = max(score, best)", True),
        ("if score > best:\n    best = score\nprint(best)", False),
        ("if step - best >= 100:\n    best += 100\n    save()", False),
        ("best = max(best, seconds)", False),
    ],
)
def test_a_best_score_matters_where_it_decides_something(tmp_path, text, decides):
    (file := tmp_path / "train.py").write_text(f"best = 0\n{text}\n")
    saving = [Place(str(file), number) for number, line in enumerate(text.splitlines(), 2) if "save()" in line]
    assert bool(source.use_as_best(ScriptVariable("best", str(file), "", "best"), saving)) == decides


def test_the_placeholder_is_the_largest_thing_that_a_save_made():
    changed = {"/out/step-4/model.pt": 10, "/out/step-4/optim.pt": 20, "/out/best.pt": 25, "/out/log.txt": 1}
    made = Checkpoint(4, SavedFiles(""), changed, frozenset(changed), frozenset({"/out/step-4"}))
    assert made.paths[0] == "/out/step-4"


def test_an_option_is_suggested_by_its_name_or_a_choice():
    assert signs.suggested_arguments([events.Option("--resume", True, ())]) == "--resume {checkpoint}"
    assert signs.suggested_arguments([events.Option("--init", True, ("new", "resume"))]) == "--init=resume"
    assert signs.suggested_arguments([events.Option("--pretrained", True, ())]) is None


@pytest.mark.parametrize(
    ("best", "loaded", "severities"),
    [(1.0, SEEDING, []), (2.0, SEEDING, ["warning"]), (2.0, None, ["error"]), (float("inf"), SEEDING, ["error"])],
)
def test_a_plateau_scheduler_that_is_saved_before_its_step_is_only_a_warning(best, loaded, severities):
    def with_plateau(number, best, loaded=None):
        made = step(number)
        made.pieces["plateau", "P"] = StatePiece("plateau", "P", {"best": best}, DROPOUT, loaded)
        return made

    found = pair(lambda n: with_plateau(n, best, loaded), lambda n: with_plateau(n, 2.0 if n < 8 else 1.0))
    assert [each.severity for each in (state.lost_schedule(found), state.missed_metric(found)) if each] == severities


@pytest.mark.parametrize(
    ("parameter", "value", "objects", "line"),
    [("start", "start", 1, 4), ("start", "0", 1, 3), ("start=0", "start", 1, 3), ("start", "start", 2, 3)],
)
def test_a_first_value_that_is_an_argument_is_chosen_where_the_object_is_made(
    tmp_path, parameter, value, objects, line
):
    file = tmp_path / "train.py"
    file.write_text(
        f"class Ramp:\n def __init__(self, {parameter}):\n  self.seen = {value}\n" + "ramp = Ramp(0)\n" * objects
    )
    assert source.initialization(ScriptVariable("ramp.seen", str(file), "Ramp", "seen")).line == line
