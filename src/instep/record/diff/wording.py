"""Words a divergence as a finding."""

import struct
from collections.abc import Iterator

from instep.record import events
from instep.record.diff import advice
from instep.record.diff.divergence import NAMED_TENSORS, Divergence, cause
from instep.record.diff.matching import EventDifference, UnmatchedEvent
from instep.report import Finding, Location, Mark, Track, phrases
from instep.report.catalogue import finding

_SLUGS = {
    "control flow": "control-flow-differs",
    "inputs": "inputs-differ",
    "constants": "inputs-differ",
    "generator": "generator-differs",
    "operation": "operation-differs",
    "state": "state-differs",
}
_SUBJECTS = {
    "batch": "the batch",
    "input": "the input of `{}`",
    "loss": "the loss",
    "gradient": "the gradient of `{}`",
    "setting": "the optimizer's `{}`",
    "weights": "`{}` after the optimizer's step",
    "state": "the optimizer's `{}`",
    "final": "`{}` at the end of the run",
    "initial": "the initial value of `{}`",
    "leaf": "`{}`, which is trained without an optimizer,",
    "saved": "`{}`, as it is saved,",
    "field": "`{}`",
    "converted": "a tensor that is handed to `{}`",
    "variable": "`{}` at the end of the run",
    "backward": "the gradient that reaches the output of `{}`",
}
_PREDICATES = {
    "inputs": "is given different inputs",
    "constants": "is given the same tensors but different scalar arguments",
    "generator": "uses a random generator in a different state",
    "operation": "gives a different result from the same inputs and generator state",
}


def describe(divergence: Divergence, ranks: list[int]) -> Finding:
    blamed = divergence.blamed
    found = finding(
        _SLUGS[cause(blamed)],
        f"the runs diverge at step {divergence.step} on {phrases.ranks(ranks)}: {_statement(blamed, divergence)}",
        ranks=ranks,
        step=divergence.step,
        locations=_locations(divergence),
        details=list(_details(divergence, ranks)),
        tracks=_tracks(divergence),
    )
    found.fix = advice.fix(blamed) or found.fix
    return found


def describe_side_difference(rank: int, step: int, difference: EventDifference) -> Finding:
    message = f"values differ from step {step} on rank {rank}, but never reach the training: {_statement(difference)}"
    locations = list(_at(difference.event.site, ""))
    return finding("side-values-differ", message, severity="note", ranks=[rank], step=step, locations=locations)


def describe_undecided(difference: EventDifference) -> str:
    site = difference.event.site
    where = "" if site.kind == "variable" else _where(site)
    return f"{_statement(difference)}{where}, and nothing shows whether it is a result of the training"


def describe_unread(site: events.Site) -> str:
    what = f"the output of `{site.name}`" if site.kind == "output" else subject(site)
    return f"{what} could not be read{_where(site)}"


def _where(site: events.Site) -> str:
    return f" ({Location.at(site.place).file}:{site.place.line})" if site.place else ""


def subject(site: events.Site) -> str:
    if site.kind != "op":
        return _SUBJECTS.get(site.kind, "`{}`").format(site.name)
    if site.caveat == "received":
        return f"what `{site.name}` delivers"
    if site.name == events.IMPORT:
        return "a tensor made from an array or from Python's numbers"
    if site.node:
        return f"`{site.name}` in backward ({site.node}" + (f", of `{site.module}`)" if site.module else ")")
    where = " in the optimizer" if site.phase == "optimizer" else f" in `{site.module}`" if site.module else ""
    return f"`{site.name}`{where}"


def _statement(difference: EventDifference, divergence: Divergence | None = None) -> str:
    site = difference.event.site
    is_value = site.kind in _SUBJECTS or (site.kind, site.name) == ("op", events.IMPORT) or site.caveat == "received"
    if not (difference.a and difference.b):
        verb = "has" if is_value else "draws from a generator with" if _draws(difference.event) else "runs"
        return f"only {'A' if difference.a else 'B'} {verb} {subject(site)}"
    if site.kind == "setting":
        return f"{subject(site)} is {_number(difference.a)!r} in A and {_number(difference.b)!r} in B"
    if site.kind == "batch":
        keys = _keys(difference, divergence.others if divergence else [])
        drawn = ", and comes from a random generator in a different state" if cause(difference) == "generator" else ""
        return "the batch differs" + (f" in {phrases.names(keys)}" if keys else "") + drawn
    if site.kind == "saved" and difference.a.site.name != site.name:
        return f"`{difference.a.site.name}` as A saves it differs from `{site.name}` as B does"
    if site.caveat == "unread" and cause(difference) in ("operation", "constants"):
        return f"{subject(site)} gives a different result, from inputs that could not all be read"
    return f"{subject(site)} {'differs' if is_value else _PREDICATES[cause(difference)]}"


def _keys(batch: EventDifference, others: list[EventDifference]) -> list[str]:
    """Text counts only in a batch that holds nothing else."""
    fields = [
        each.event.site
        for each in others
        if each.event.site.kind == "field" and each.event.clock == batch.event.clock and each.order > batch.order
    ]
    return [site.name for site in fields if site.caveat != "text"] or [site.name for site in fields]


def _draws(event: UnmatchedEvent) -> bool:
    return event.site.kind == "op" and bool(event.values[events.GENERATOR])


def _number(event: UnmatchedEvent) -> float:
    (number,) = struct.unpack("d", struct.pack("Q", event.values[events.OUTPUTS]))
    return number if event.site.decisive else bool(number)


def _at(site: events.Site | None, note: str) -> Iterator[Location]:
    if site and site.place:
        yield Location.at(site.place, note)


def _locations(divergence: Divergence) -> list[Location]:
    blamed, site = divergence.blamed, divergence.blamed.event.site
    moved = blamed.a and blamed.b and _line(blamed.a.site) != _line(blamed.b.site)
    note = "only one run reaches this line" if cause(blamed) == "control flow" else "the first difference"
    found = list(_at(site, f"{note}, in B" if moved else note))
    if moved and blamed.a:
        found += _at(blamed.a.site, "the same place in A")
    if site.caller and _is_helper(site, divergence.proof.event.site):
        found.append(Location.at(site.caller, "called from here"))
    if blamed is not divergence.proof:
        found += _at(divergence.proof.event.site, "it has reached the training here")
    if (
        divergence.guess
        and cause(blamed) != "operation"
        and not (cause(blamed) == "control flow" and site.kind == "op")
    ):
        step, guess = divergence.guess
        when = "before" if step == divergence.step else f"at step {step}"
        found += _at(guess.event.site, f"a possible source (a guess): {when}, {_statement(guess)}")
    lines = [(each.file, each.line, each.source) for each in found]
    return [each for index, each in enumerate(found) if lines.index(lines[index]) == index]


def _is_helper(site: events.Site, proof: events.Site) -> bool:
    """Who called the function that holds the training loop is of no interest."""
    loop = proof.place.function if proof.place and proof.kind != "op" else None
    return site.place is not None and site.place.function not in ("main", loop)


def _line(site: events.Site) -> tuple[int, str] | None:
    return (site.place.line, site.place.source) if site.place else None


def _details(divergence: Divergence, ranks: list[int]) -> Iterator[str]:
    blamed, site = divergence.blamed, divergence.blamed.event.site
    if blamed is not divergence.proof:
        yield f"as a result, {_statement(divergence.proof, divergence)}"
    if blamed.a and blamed.b and blamed.a.layout != blamed.b.layout:
        yield f"it is {blamed.a.layout or 'no tensor'} in A, and {blamed.b.layout or 'no tensor'} in B"
    if divergence.since and site.kind == "op":
        yield f"this line has differed since step {divergence.since[0]}, when {_statement(divergence.since[1])}"
    elif site.caveat == "received":
        yield (
            "no recorded operation on any rank made the difference: the collective may reduce in a different way or "
            "order, as NCCL does on a different topology"
        )
    elif site.kind == "op" and cause(blamed) == "inputs" and site.caveat == "unwritten":
        yield "one of its inputs came from `torch.empty`, and no recorded operation has filled all of it"
    elif site.kind == "op" and cause(blamed) == "inputs" and site.name != events.IMPORT:
        yield (
            "no recorded operation of this step made the difference: it came from numpy, a file, another rank, "
            "compiled code or an earlier step"
        )
    if site.kind in ("module", "output") and cause(blamed) == "operation":
        yield "the cause is in the module's own computation, or in its buffers, or its weights changed between steps"
    if site.kind in NAMED_TENSORS:
        names = list({each.event.site.name: 0 for each in divergence.others if each.event.site.kind == site.kind})
        yield f"{phrases.count(len(names), 'tensor')} in all: {phrases.names(names)}"
    if site.kind in ("weights", "state") and divergence.guess and divergence.guess[1].event.site.kind == "setting":
        yield f"the gradients were the same, and {_statement(divergence.guess[1])}"
    elif site.kind in ("weights", "state"):
        yield "gradients and settings were the same, so the cause is in the optimizer's step or its earlier state"
    if site.kind == "final" and divergence.step:
        yield "they were equal after the last optimizer step, which is the line shown, and were changed later"
    elif site.kind == "final":
        yield "no optimizer step was seen, as happens when it is compiled, so the line shown is the last backward"
    if site.kind == "saved" and not blamed.is_novel:
        yield "the other run saves the same values under another name, or in another file"
    elif site.kind in ("saved", "converted"):
        yield "the batches, outputs, gradients and weights that were recorded up to here are the same"
    if site.kind == "gradient" and len(ranks) > 1:
        yield "gradients are read after the ranks have averaged them, so the cause may lie on any rank"
    generators = [each.event.site.name for each in divergence.others if each.event.site.kind == "generator"]
    if generators:
        yield f"global generators whose state differs at the end of that step: {', '.join(dict.fromkeys(generators))}"


def _tracks(divergence: Divergence) -> list[Track]:
    following = divergence.others[divergence.others.index(divergence.blamed) :]
    previous = divergence.blamed.event.previous
    shared = [_mark(previous)] if previous else []
    return [
        Track(
            [divergence.rank],
            shared,
            [_mark(each.site, each.layout, _short(each)) for each in of_run if each][:4],
            name,
        )
        for name, of_run in (("A", [each.a for each in following]), ("B", [each.b for each in following]))
    ]


def _short(event: UnmatchedEvent) -> str:
    return (
        repr(_number(event)) if event.site.kind == "setting" else f"fingerprint `{event.values[events.OUTPUTS]:016x}`"
    )


def _mark(site: events.Site, *facts: str) -> Mark:
    where = f"line {site.place.line}" if site.place else ""
    label = site.name if site.kind in ("op", "module", "batch", "loss") else f"{site.kind}: {site.name}"
    return Mark(label, note=", ".join(filter(None, [where, *facts])))
