"""Which state a resumed run lacks: weights, an optimizer's, a schedule, a loss scale, an average, or a variable."""

import math
from collections.abc import Iterator

from instep.check.analysis.blame import locations
from instep.check.resume import events
from instep.check.resume.analysis import source
from instep.check.resume.analysis.pairs import Aligned, Pair
from instep.check.resume.analysis.records import PieceKey
from instep.check.resume.events import ScriptVariable, StatePiece
from instep.report import Finding, Location, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

LOAD_NOTE = "the checkpoint is read here"
_NOT_LOADED = "this is not restored"


def lost_weights(pair: Pair) -> Finding | None:
    lost = [(step, key) for step in pair.steps(0) for key in step.unbroken.of("weights") if _missing(step, key)]
    if not lost or pair.trains_alike:
        return None
    (step, key), ranks = lost[0], sorted({step.rank for step, _ in lost})
    piece, names = step.resumed.pieces[key], _missing(step, key)
    initial = pair.unbroken.ranks[step.rank][0].weights
    how = "their initial values" if all(piece.parts[name] in initial for name in names) else "different values"
    places = [(piece.loaded, "this does not restore them"), (pair.load, LOAD_NOTE)]
    others = (step.unbroken.pieces[each] for each in _modules(pair) if each in step.unbroken.pieces)
    twin = next((each for each in others if each.likeness == piece.likeness != 0 and each.variable), None)
    if twin and twin.variable and how == "different values":
        how = f"the values of `{twin.name}`"
        places.insert(
            0, (source.handing_over(twin.variable), "this may put them into the model before a save (a guess)")
        )
    what = f"{len(names)} of the {phrases.count(len(piece.parts), 'trained tensor')}"
    message = f"{pair.when}, {what} have {how} instead of the saved ones{_on(pair, ranks)}"
    return finding(
        "weights-lost",
        message,
        ranks=ranks,
        step=pair.at,
        locations=locations(*places),
        details=[f"they are {phrases.names(names)}"],
    )


def _missing(step: Aligned, key: PieceKey) -> list[str]:
    if key not in step.resumed.pieces:
        return []
    had = {*step.unbroken.pieces[key].parts.values()}
    return [name for name, digest in step.resumed.pieces[key].parts.items() if had and digest not in had]


def lost_at_the_start(pair: Pair) -> list[Finding]:
    """What must be equal at the first step, whatever data and draws follow."""
    return [*lost_optimizers(pair), *_scalers(pair), *_averages(pair)]


def _differing(step: Aligned, key: PieceKey) -> list[str]:
    one, other = step.unbroken.pieces.get(key), step.resumed.pieces.get(key)
    if one is None or other is None:
        return []
    return [name for name, value in one.parts.items() if not _is_close(value, other.parts.get(name))]


def _is_close(one: int | float, other: int | float | None) -> bool:
    return repr(one) == repr(other) or (isinstance(other, float) and math.isclose(one, other, rel_tol=1e-6))


def lost_optimizers(pair: Pair) -> Iterator[Finding]:
    lost = [(step, key) for step in pair.steps(0) for key in step.unbroken.of("optimizer") if _differing(step, key)]
    if lost and not pair.trains_alike:
        (step, key), ranks = lost[0], sorted({step.rank for step, _ in lost})
        piece, weights = step.resumed.pieces[key], step.resumed.pieces.get(("weights", key[1]))
        alone = None if piece.loaded or not weights else weights.loaded
        how = "has different values for" if piece.parts else "has lost"
        yield finding(
            "optimizer-lost",
            f"{pair.when}, the optimizer {how} {phrases.names(_differing(step, key))}{_on(pair, ranks)}",
            ranks=ranks,
            step=pair.at,
            locations=_places(pair, piece, (alone, "the weights are restored here, without it")),
            details=[
                "its first updates then have a different size and direction, which often shows as a jump in the loss"
            ],
        )


def _scalers(pair: Pair) -> Iterator[Finding]:
    for key in pair.start.unbroken.of("scaler"):
        if _differing(pair.start, key):
            yield finding(
                "state-lost",
                f"{pair.when}, the loss scaler is reset: {_values(pair.start, key)}",
                step=pair.at,
                locations=_places(pair, pair.start.resumed.pieces[key]),
                details=["once the scale has fallen below its initial value, each resume overflows and skips steps"],
                fix="save scaler.state_dict() with the checkpoint, and call scaler.load_state_dict() on resuming",
            )


def _averages(pair: Pair) -> Iterator[Finding]:
    """Only the first rank's count, since DDP gives its buffers to the others."""
    for key in _modules(pair):
        names = [name for name in _differing(pair.start, key) if name in _differing(pair.end, key)]
        if names and _changes(pair, key) and not _is_a_copy(pair, key):
            yield _lost_module(pair, pair.start, key, f"has different values in {phrases.names(names)}")


def _modules(pair: Pair) -> list[PieceKey]:
    return [*pair.start.unbroken.of("module"), *pair.start.unbroken.of("tensors")]


def _history(pair: Pair, key: PieceKey) -> list[StatePiece]:
    return [step.pieces[key] for step in pair.unbroken.steps if key in step.pieces]


def _changes(pair: Pair, key: PieceKey) -> bool:
    return any(each.parts != _history(pair, key)[0].parts for each in _history(pair, key))


def _is_a_copy(pair: Pair, key: PieceKey) -> bool:
    """It only ever holds what another held before it, as a model for evaluation does. Its effects then decide."""
    if pair.start.unbroken.pieces[key].likeness == pair.start.resumed.pieces[key].likeness:
        return False
    own = [each.likeness for each in _history(pair, key)]
    others = {each for step in pair.unbroken.steps for each in step.pieces} - {key}
    values = ({each.likeness for each in _history(pair, other)} for other in others)
    is_weights = {each.likeness for other in others if other[0] == "weights" for each in _history(pair, other)}
    return {*own} - {own[0]} <= is_weights or any(
        {*own} - {own[0]} <= each and len(each) > len({*own}) for each in values
    )


def _lost_module(pair: Pair, step: Aligned, key: PieceKey, what: str) -> Finding:
    piece = step.resumed.pieces[key]
    effect = "the trained weights are the same, but whatever is evaluated or saved from it is not"
    return finding(
        "state-lost",
        f"{pair.when}, `{piece.name}` {what}{_on(pair, [step.rank]) if step.rank else ''}",
        step=pair.at,
        locations=_places(pair, piece),
        details=[effect] if pair.trains_alike else [],
    )


def module_that_differs(pair: Pair) -> Finding | None:
    """For a run that trains otherwise: a difference that is harmless where it does not."""
    for step in pair.steps(0):
        for key in _modules(pair):
            is_broadcast = step.rank != pair.start.rank and key[0] == "module"  # DDP makes those equal first
            if (names := _differing(step, key)) and not is_broadcast:
                return _lost_module(pair, step, key, f"has different values in {phrases.names(names)}")
    return None


def other_modes(pair: Pair) -> Finding | None:
    for key, piece in pair.start.unbroken.of("module").items():
        other = pair.start.resumed.pieces.get(key, piece)
        for name, number in piece.modes.items():
            if other.modes[name] != number and not pair.trains_alike:
                found = _lost_module(pair, pair.start, key, f"has {other.modes[name]} {name}, and not {number}")
                found.fix = "a state_dict holds neither train() nor requires_grad: set them again after loading"
                found.locations = locations((pair.load, LOAD_NOTE)) + found.locations[:1] * (not pair.load)
                return found
    return None


def average_that_drifts(pair: Pair) -> PieceKey | None:
    """One that was restored, but is then updated in another way."""
    drifting = (key for key in _modules(pair) if _differing(pair.end, key) and not _differing(pair.start, key))
    return next((key for key in drifting if _changes(pair, key)), None) if pair.trains_alike else None


def lost_schedule(pair: Pair) -> Finding | None:
    """A scheduler whose position is lost. The rates may be the same for a long time yet."""
    keys = [key for key in pair.start.unbroken.of("scheduler") if _differing(pair.end, key)]
    keys += [key for key in pair.start.unbroken.of("plateau") if not _misses_one_metric(pair, key)]
    for key in keys:
        if _differing(pair.start, key):
            piece = pair.start.resumed.pieces[key]
            rate = other_rate(pair) or f"its later learning rates will differ: {_values(pair.start, key)}"
            message = f"{pair.when}, {piece.name} is at a different point of its schedule"
            return finding("schedule-lost", message, step=pair.at, locations=_places(pair, piece), details=[rate])
    return None


def missed_metric(pair: Pair) -> Finding | None:
    """Lightning saves before it steps a scheduler that follows a metric, and a resumed run leaves that step out."""
    key = next((key for key in pair.start.unbroken.of("plateau") if _misses_one_metric(pair, key)), None)
    if key is None:
        return None
    piece = pair.start.resumed.pieces[key]
    return finding(
        "schedule-lost",
        f"{pair.when}, {piece.name} misses the last metric before the checkpoint",
        severity="warning",
        step=pair.at,
        locations=locations((piece.made, "this is saved before it is stepped"), (pair.load, LOAD_NOTE)),
        details=[f"{_values(pair.start, key)}, so it may reduce the learning rate at a different epoch"],
        fix="save after scheduler.step(metric); Lightning's ModelCheckpoint always saves before it",
    )


def _misses_one_metric(pair: Pair, key: PieceKey) -> bool:
    """It was restored as it stood one step earlier, and the rates are still the same."""
    if not pair.at or not _differing(pair.start, key) or other_rate(pair):
        return False
    piece, earlier = pair.start.resumed.pieces[key], pair.unbroken.steps[pair.at - 1].pieces.get(key)
    return piece.loaded is not None and earlier is not None and earlier.parts == piece.parts


def other_rate(pair: Pair) -> str | None:
    """A scheduler that follows a metric may part from the unbroken one wherever the draws are other ones."""
    for step, key in pair.other_settings():
        if not step.unbroken.of("plateau") or step.unbroken.weights == step.resumed.weights:
            values = f"{step.resumed.settings[key]:.4g} and not {step.unbroken.settings[key]:.4g}"
            return f"in step {pair.at + step.number + 1}, `{key[1]}` is {values}"
    return None


def scheduler_places(pair: Pair) -> list[Location]:
    return [each for piece in pair.start.resumed.of("scheduler").values() for each in _places(pair, piece)][:2]


def suspects(pair: Pair) -> dict[str, ScriptVariable]:
    """The variables that differ at the first step. That proves nothing: most are timers, totals and the last batch."""
    found: dict[str, ScriptVariable] = {}
    for step in pair.steps(0):
        for key, variable in step.unbroken.variables.items():
            if repr(step.resumed.variables.get(key, variable)) != repr(variable) and source.assignments(variable):
                found.setdefault(key, variable)
    return found


def starts_again(pair: Pair, key: str) -> bool:
    first, resumed = pair.unbroken.steps[0].variables.get(key), pair.start.resumed.variables.get(key)
    return first is not None and first == resumed != pair.start.unbroken.variables.get(key)


def change_of(pair: Pair, key: str) -> str:
    step = next(each for each in pair.steps(0) if each.unbroken.variables.get(key) != each.resumed.variables.get(key))
    one, other = step.unbroken.variables[key], step.resumed.variables[key]
    if one.number is None or other.number is None:
        return f"`{one.name}` is not restored"
    return f"`{one.name}` is {other.number:.6g} and not {one.number:.6g}"


def lost_decisions(pair: Pair) -> Iterator[Finding]:
    """A number that starts again and that a later decision rests on, which a few steps cannot show."""
    saves = [place for each in pair.unbroken.of(events.Serialized) for place in each.stack]
    for key, variable in suspects(pair).items():
        if variable.number is None or not starts_again(pair, key):
            continue
        if (test := source.use_as_best(variable, saves)) and not _copies_a_count(pair, key):
            effect = "so the first result after a resume counts as the best, however poor it is"
        elif source.is_counted_up(variable) and (test := source.loop_exit(variable)) and _only_grows(pair, key):
            effect = "so the loop goes on for longer after each resume"
        else:
            continue
        places = (
            (source.first_assignment(variable), _NOT_LOADED),
            (test, "it is used in this condition"),
            (pair.load, LOAD_NOTE),
        )
        message = f"{pair.when}, {change_of(pair, key)}, {effect}"
        yield finding("state-lost", message, step=pair.at, locations=locations(*places))


def _copies_a_count(pair: Pair, key: str) -> bool:
    """As the step of the last save does. It is compared and kept as a best score is, and its loss costs one save."""
    own = _numbers(pair, key)
    counts = (each for each in pair.start.unbroken.variables if each != key and _only_grows(pair, each))
    is_whole = all(isinstance(each, int) for each in own)
    return is_whole and any({*own} - {own[0]} < {*_numbers(pair, each)} for each in counts)


def _numbers(pair: Pair, key: str) -> list[int | float]:
    return [each.number or 0 for step in pair.unbroken.steps if (each := step.variables.get(key))]


def _only_grows(pair: Pair, key: str) -> bool:
    """A count within an epoch or between two saves does not."""
    numbers = _numbers(pair, key)
    return numbers == sorted(numbers)


def _values(step: Aligned, key: PieceKey) -> str:
    name = _differing(step, key)[0]
    one, other = step.unbroken.pieces[key].parts[name], step.resumed.pieces[key].parts.get(name, 0)
    return f"`{name}` is {other:.6g} and not {one:.6g}"


def _places(pair: Pair, piece: StatePiece, *others: tuple[Place | None, str]) -> list[Location]:
    made: Place | None = piece.made or source.first_assignment(piece.variable)
    blamed = [
        (piece.loaded, "this does not restore all of it"),
        (made, "it is made here" if piece.loaded else _NOT_LOADED),
    ]
    if piece.is_late:
        blamed.insert(
            0, (made, "this is made after the optimizer was loaded, and starts from the loaded learning rates")
        )
    return locations(*blamed, (pair.load, LOAD_NOTE), *others)


def _on(pair: Pair, ranks: list[int]) -> str:
    return "" if {*ranks} == pair.resumed.ranks.keys() else f" on {phrases.ranks(ranks)}"
