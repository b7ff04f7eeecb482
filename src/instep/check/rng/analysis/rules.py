"""The `rng` question: is a stream repeated across ranks, workers, steps or epochs?"""

from collections.abc import Set

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_groups import RankGroups
from instep.check.analysis.rank_trace import RankTrace, rank_traces
from instep.check.answer import Answer, evidence
from instep.check.launch_events import Run
from instep.check.rng.analysis import shapes
from instep.check.rng.analysis.repeats import ORDER, PICKS, RepeatedDraws, find_repeats
from instep.report import Finding, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

_SLUGS = {
    "steps": "repeated-each-step",
    "workers": "shared-by-workers",
    "epochs": "repeated-each-epoch",
    "ranks": "shared-by-ranks",
}
_WHERE = {"steps": "in every step", "workers": "in every worker", "epochs": "in every epoch", "ranks": "on every rank"}
_SEEDED = {
    "steps": "resets the generator to the same state before each step",
    "workers": "every worker starts from this state",
    "epochs": "every epoch starts from this state",
    "ranks": "the same seed on every rank",
}
_SAMPLING = "sampling noise"
_MASKS = ("input masks", "dropout masks")
_USES = (_SAMPLING, "noise", "augmentation", *_MASKS)  # the gravest first
_WEIGHT = {
    _SAMPLING: "serious: equal prompts or states get equal completions or actions, so a group holds duplicates",
    "noise": "serious where the noise is what the model learns from, as in diffusion: the batch has fewer distinct "
    "noise values than samples, and more ranks or steps add none",
    "augmentation": "moderate: the samples differ, but they get fewer distinct augmentations than they should",
    "input masks": "mild: the samples differ, though the same positions are masked in them",
    "dropout masks": "mild: the samples differ, so only the regularisation is a little weaker",
}
_FROZEN = "serious: the model always sees the same random values, and can memorize them"
_SAME_SAMPLES = "the ranks also load the same samples, so give them different ones first"
_MODEL_PARALLEL_FIX = (
    "once the model is built, seed by the data-parallel rank, as in torch.manual_seed(seed + dp_rank); "
    "ranks that split a layer must keep the same seed"
)
_MOST_LINES = 3  # that draw, in one finding
_CALLER_NOTE = "called from here"


def answer(run: Run, in_data_errors: Set[tuple[str, int]] = frozenset()) -> Answer:
    """A shared stream that picks the batches has been reported as what it does to the data, at these lines."""
    traces = rank_traces(run)
    groups = RankGroups(traces)
    repeats = [each for group in groups.data_parallel for each in find_repeats(group)]
    by_cause: dict[object, list[RepeatedDraws]] = {}
    for repeat in repeats:
        cause = _seeding(repeat)
        by_cause.setdefault((cause.file, cause.line) if cause else repeat.across[0], []).append(repeat)
    stale = _stale(traces)
    causes = [each for each in by_cause.values() if not (stale and each[0].uses[0].is_own)]
    found = [_finding(each) for each in causes if not _picks_the_batches(each, in_data_errors)]
    for each in found:
        if each.slug == "shared-by-ranks" and groups.is_model_parallel:
            each.fix = _MODEL_PARALLEL_FIX
    if_replicas = find_repeats([*groups.largest, *groups.unexplained]) if groups.unexplained else []
    gaps = [groups.gap] if any("ranks" in each.across for each in if_replicas) else []
    if len(found) < len(causes):
        gaps.append("its repeated random numbers are the cause of the `data` error: fix that first")
    return Answer(findings=stale + found, examined=_examined(run, traces), gaps=gaps)


def _picks_the_batches(repeats: list[RepeatedDraws], in_data_errors: Set[tuple[str, int]]) -> bool:
    lines = [(each.file, each.line) for each in _finding(repeats).locations if each.note != _CALLER_NOTE][:2]
    return in_data_errors >= {*lines} and not any(_use(each.draw, repeats) == _SAMPLING for each in repeats)


def _examined(run: Run, traces: list[RankTrace]) -> str:
    """A script that draws nothing passes, once it has been watched while it trained."""
    watched = evidence(rank=len(traces), iteration=max(len(trace.iterations) for trace in traces))
    return watched and f"{watched}, {phrases.count(len(run.everywhere(events.RandomDraw)), 'random call')}"


def _stale(traces: list[RankTrace]) -> list[Finding]:
    """Samples that are seeded by an epoch that the workers never get. Long epochs would not show the repeats."""
    for each in (each for trace in traces for each in trace.of("train") if each.stale_attribute):
        if draw := next((draw for draw in each.draws if draw.fresh), None):
            name = each.stale_attribute
            found = finding(
                "repeated-each-epoch",
                "each sample's augmentation is the same in every epoch",
                ranks=[trace.number for trace in traces],
                step=each.step,
                locations=blame.locations(
                    (blame.seeding(draw), f"in the workers, the dataset's `{name}` keeps its first value"),
                    (each.place, "its workers are persistent, and keep their copies of the dataset"),
                ),
                details=[_WEIGHT["augmentation"]],
                fix=f"keep `{name}` in shared memory, as in a multiprocessing.Value, or leave out persistent_workers",
            )
            return [found]
    return []


def _use(draw: events.RandomDraw, repeats: list[RepeatedDraws]) -> str:
    if _masks_inputs(draw, repeats):
        return "input masks"
    if draw.during in ("sample", "collate"):
        return "augmentation"
    if draw.is_rollout:
        return _SAMPLING
    is_mask = draw.name in shapes.MASKS or "attention" in draw.name
    return "dropout masks" if is_mask and draw.during == "forward" else "noise"


def _masks_inputs(draw: events.RandomDraw, repeats: list[RepeatedDraws]) -> bool:
    """A collator draws a mask, as for a masked language model, or picks the tokens that it puts under that mask."""
    masks = any(each.draw.during == "collate" and each.draw.name in shapes.MASKS for each in repeats)
    return masks and draw.during == "collate" and draw.name in shapes.MASKS | PICKS


def _seeding(repeat: RepeatedDraws) -> Place | None:
    use = repeat.uses[0]
    if (origin := use.draw.origin).restored and (repeat.across[0] != "ranks" or not origin.stack):
        return origin.restored
    return next(iter(_seeding_stack(repeat)), None)


def _seeding_stack(repeat: RepeatedDraws) -> tuple[Place, ...]:
    """The loader seeds its workers by a draw from a stream of the rank's, so that stream's seed is theirs."""
    use = repeat.uses[0]
    inherited = use.source.seed_draw if use.source and use.worker is not None else None
    return use.draw.origin.stack or (inherited.origin.stack if inherited else ())


def _helpers_call(repeat: RepeatedDraws) -> Place | None:
    """One more line to show, where the name suggests a function that only passes on the seed that it was given."""
    stack = _seeding_stack(repeat)
    return stack[1] if len(stack) > 1 and "seed" in stack[0].function.lower() else None


def _finding(repeats: list[RepeatedDraws]) -> Finding:
    repeats = sorted(repeats, key=lambda each: (ORDER.index(each.across[0]), _USES.index(_use(each.draw, repeats))))
    worst = repeats[0]
    across, uses = worst.across[0], list(dict.fromkeys(_use(each.draw, repeats) for each in repeats))
    where, seeded = " and ".join(_WHERE[each] for each in worst.across), _SEEDED[across]
    if across == "ranks" and worst.uses[0].step != worst.uses[1].step and worst.uses[0].worker is None:
        where, seeded = "on one rank as on another at a different step", "different ranks and steps get the same seed"
    drawn = [(each.draw.place, f"generates the {_use(each.draw, repeats)}") for each in repeats[:_MOST_LINES]]
    source = worst.uses[0].source if worst.uses[0].worker is not None else None
    return finding(
        _SLUGS[across],
        f"the {' and '.join(uses)} {'are' if uses[1:] or uses[0] in _MASKS else 'is'} the same {where}",
        severity="warning" if across == "ranks" and {*uses} <= {*_MASKS} else "error",
        ranks=sorted({use.rank for use in worst.uses}),
        step=worst.uses[0].step,
        locations=blame.locations(
            (_seeding(worst), seeded),
            (_helpers_call(worst), _CALLER_NOTE),
            *drawn,
            (blame.place(source), "starts the workers"),
        ),
        details=[
            f"the random numbers come from {_stream(worst.draw)}, which starts from the same state each time",
            _FROZEN if across == "steps" else _SAME_SAMPLES if _has_same_samples(worst) else _WEIGHT[uses[0]],
        ],
        **_fix(worst),
    )


def _has_same_samples(repeat: RepeatedDraws) -> bool:
    one, other = (use.source for use in repeat.uses[:2])
    if not (one and other) or one.rank == other.rank:
        return False
    mine, theirs = ([batch.digest for batch in each.delivered] for each in (one, other))
    return len({*mine}) > 1 and mine == theirs


def _stream(draw: events.RandomDraw) -> str:
    library, _, own = draw.stream.partition(" ")
    if own:
        return f"a generator of {'`random`' if library == 'random' else library} that the script made"
    return events.GLOBAL_STREAMS[library]


def _fix(repeat: RepeatedDraws) -> dict[str, str]:
    use = repeat.uses[0]
    if use.is_own:
        return {"fix": "put the epoch into each sample's seed too, as in default_rng([seed, epoch, index])"}
    if repeat.across[0] != "ranks":
        return {}
    if " " in use.draw.stream:
        return {"fix": "put the rank into this generator's seed, as in default_rng([seed, rank])"}
    if use.worker is not None and use.draw.origin.stack:
        return {"fix": "seed workers from torch.initial_seed(), and seed torch by the rank before the loader starts"}
    return {}
