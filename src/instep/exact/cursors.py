"""Each loader's position, the loops that are open on them, and what a state says of both."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal

from instep.exact.doubts import Doubts
from instep.exact.errors import ExactError
from instep.exact.loader_names import LoaderIdentity, LoaderNames
from instep.exact.order import Cursor
from instep.exact.rng_streams import EpochStartDraws
from instep.exact.script import draws
from instep.exact.script.loop_entries import LoopEntries
from instep.library.control_flow import LoopStatement, Stack, loops_around

_FROM_AN_EPOCHS_END = "Keep the dataset and the global batch size, or change them from a state saved between epochs"
_NAME_IT = "If the script builds a new dataset for each epoch, give its loader a fixed name="
_COUNTED_STEPS = (
    "the script counts the steps of [{}] and leaves the loop at the last one, but the resumed loop had fewer and ran "
    "out, so the random numbers after it are not those of an uninterrupted run. Let the loop end by itself"
)
_REBUILT = (
    f"loaders of [{{}}] are built in the loop, and the resume mistook which of them share a dataset, so their order "
    f"differs from that of an uninterrupted run. {_NAME_IT}"
)
_MAY_BE_REBUILT = f"the dataset of [{{}}] may be a new one in each epoch, and was taken for the same. {_NAME_IT}"
_MAY_COUNT = (
    "the script may count the steps of [{}] and leave the loop at the last one, but the resumed loop had fewer and ran "
    "out. Let the loop end by itself"
)
_BROKE_AT_LAST = (
    "the state was saved after a `break` at the last step of [{}], so it is unclear whether the code for the end of "
    "that epoch had run, and an epoch may be lost or ended twice. Let the loop end by itself, or save before the "
    "`break`"
)
_UNRESUMABLE = {
    "ahead": "the state was saved while steps had been read ahead of the one that trained, and they count as done. "
    "Take steps from the loader one at a time; it prefetches by itself with num_workers",
    "uneven": "the state was saved after the step of one zipped loader and before that of another, so they would "
    "resume out of sync. Save when the steps of all of them are done",
}


@dataclass(eq=False)
class Iteration:
    """A loop over a loader."""

    cursor: Cursor
    steps: int | None  # of a whole epoch
    began: int  # the run's step then; zipped loaders have the same
    counted: int  # the cursor's count then
    top: EpochStartDraws | None = None
    given: int = 0  # steps
    epochs: LoopStatement | None = None  # the script's loop around it
    body: LoopStatement | None = None  # the script's loop that takes them
    by_for: bool = False  # whether it is a `for` statement over them, or else calls `next()`
    per_epoch: bool = False  # whether the iterator was made in a loop around that one
    # It is "cut" if `zip` or `islice` ended the script's loop, and "left" after a `break` or an exception.
    status: Literal["open", "left", "cut"] = "open"
    is_alone: bool = True  # no loader that is zipped with it has ended it
    has_moved_on: bool = False  # the script has left it at the last step, and goes on to its next epoch
    is_counted: bool | None = None  # whether the script itself would end it at the last step
    digest_now: Callable[[], str] | None = None  # of the data, if this loop began with a digest

    def is_inside(self, stack: Stack) -> bool:
        """Whether the script stands in the loop. A variable may keep an iterator open after that."""
        return self.status == "open" and self.body is not None and self.body.holds(stack)

    def is_over(self, stack: Stack) -> bool:
        """Whether the script has gone on past the loop. A `break` may also be followed by a last save."""
        if self.status == "open" and not self.by_for:
            return self.per_epoch and not self.is_inside(stack)
        return self.status == "cut" or ((self.cursor.continued or self.has_moved_on) and not self.is_inside(stack))

    @property
    def pending(self) -> int:
        return self.given - (self.cursor.counted - self.counted)


class Cursors(dict[str, Cursor]):
    def __init__(self, doubts: Doubts, entries: LoopEntries) -> None:
        super().__init__()
        self.names, self._doubts = LoaderNames(entries), doubts
        self.strict = True
        self.ahead = False  # whether steps count as done that come after the one that trained last
        self.active: Iteration | None = None  # gave the latest step, and no loop has run to its end since
        self.loaded: dict[str, Any] | None = None  # the state, until the run moves on from it
        self._iterations: dict[str, Iteration] = {}  # each loader's latest, unless it ran to its end
        self._interrupted = ""  # the loader that was in use when the loaded state was saved
        self._latest = ""
        self._open: set[str] = set()  # when the loaded state was saved, and not iterated since
        self._overtaken = ""  # another loader, that has finished an epoch in the meantime
        self._ran_out: set[str] = set()  # whose latest loop was a resumed one, and ran to the epoch's end
        self._broke = ""  # the loader whose loop was left at its last step before the loaded state was saved
        self._legacy = False

    def __missing__(self, name: str) -> Cursor:
        return self.setdefault(name, Cursor())

    def refuse(self, problem: str) -> None:
        """A resume would not give the bits of a run that never stopped."""
        if self.strict:
            raise ExactError(f"{problem}. To resume without bitwise reproducibility, load the state with strict=False")
        warnings.warn(problem, stacklevel=1)

    def begin(
        self,
        identity: LoaderIdentity,
        dataset: object,
        loops: list[LoopStatement],
        sizes: str,
        steps: int | None,
        step: int,
    ) -> Iteration:
        """A loader with that many steps an epoch starts an iteration, at that step of the run."""
        self._doubts.pop(subject := f"the dataset of {identity.kind}", None)
        if (is_right := self.names.use(identity, dataset, loops)) is None:
            self._doubts[subject] = _MAY_BE_REBUILT.format(identity.kind)
        elif not is_right:
            self.refuse(_REBUILT.format(identity.kind))
        name = identity.name
        self._doubts.pop(f"the steps of {name}", None)
        if self._interrupted and self._interrupted not in self.names.in_use and not self[name].position:
            self._report_other_loader(identity)
        cursor, self._interrupted, self._latest = self[name], "", name
        if cursor.position and cursor.restored and cursor.sizes != sizes:
            raise ExactError(
                f"the state was saved in the middle of an epoch of {cursor.sizes}, and this loader has {sizes}. "
                f"{_FROM_AN_EPOCHS_END}"
            )
        if name in self._open and self._overtaken and not cursor.continued:
            self.refuse(
                f"the state was saved in a loop over [{name}], and before resuming it the script took an epoch of "
                f"[{self._overtaken}], which an uninterrupted run did not. Skip a loop that had ended, as with `if "
                "first.epoch == epoch:`, or save at the end of an epoch"
            )
        if (earlier := self._iterations.pop(name, None)) and cursor.counted > earlier.counted:
            stops = cursor.position == steps and earlier.is_alone
            if stops and not cursor.stops_at_last and name == self._broke and name in self._ran_out:
                self.refuse(_BROKE_AT_LAST.format(name))
            elif stops and not cursor.stops_at_last and name in self._ran_out and earlier.top:
                self.refuse(_COUNTED_STEPS.format(name))
            cursor.continued, cursor.restored, cursor.stops_at_last = True, False, stops
            self._ran_out.discard(name)
        # `loader.epoch` names the epoch that was left. A counter of the script's own may name that or the next.
        if name == self._broke and cursor.restored and not cursor.epoch_was_read and loops and loops[0].is_for():
            self._broke = ""
            self.refuse(_BROKE_AT_LAST.format(name))
        # Left at its last step, an epoch is over. A restored one still gets its empty iteration, so that the script's
        # code for the end of that epoch runs.
        if cursor.position and not cursor.restored and (cursor.position == steps or cursor.sizes != sizes):
            cursor.next_epoch()
        cursor.sizes = sizes
        iteration = self._iterations[name] = Iteration(
            cursor, steps, step, cursor.counted, epochs=next(iter(loops), None)
        )
        return iteration

    def start(self, name: str, iteration: Iteration) -> None:
        """Its first step is asked for."""
        cursor = iteration.cursor
        # Format 1 does not say whether `zip` had ended the loop. It had if a zipped loader is in a new epoch.
        zipped = any(each.given and not each.cursor.position for each in self._zipped(iteration))
        if self._legacy and zipped and cursor.restored and cursor.position == iteration.steps:
            cursor.next_epoch()
        self._open.discard(name)
        follows_resumed = name in self._ran_out and iteration.top and not cursor.stops_at_last
        if follows_resumed and iteration.by_for and iteration.body and draws.may_count(iteration.body):
            self._doubts[f"the steps of {name}"] = _MAY_COUNT.format(name)

    def end(self, name: str, iteration: Iteration) -> None:
        """It has run to the end of its epoch."""
        self._doubts.pop(f"the steps of {name}", None)
        for each in self._zipped(iteration):
            each.status, each.cursor.restored, each.is_alone = "cut", False, False
            self._open -= {other for other in self._open if self[other] is each.cursor}
        if self._iterations.get(name) is iteration:
            del self._iterations[name]
        self._ran_out = self._ran_out | {name} if iteration.cursor.resumed else self._ran_out - {name}
        if self._open and iteration.given and not iteration.cursor.resumed:
            self._overtaken = name
        iteration.cursor.restored, self.active = False, None

    def interrupted(self, stack: Stack) -> tuple[Iteration | None, bool]:
        """The outermost loop that a resumed script would start again, and whether the script still stands in it."""
        if inside := [each for each in self._iterations.values() if each.is_inside(stack)]:
            return max(inside, key=lambda each: (each.by_for, *_extent(each.body), each.began)), True
        return (self.active if self.active and not self.active.is_over(stack) else None), False

    def loop_around_save(self, stack: Stack, epoch_loops: Collection[object]) -> tuple[LoopStatement | None, bool]:
        """The innermost loop that trains, and whether it is a `for` statement over a loader."""
        own = {each.body: each.by_for for each in self._iterations.values() if each.is_inside(stack)}
        loop = next((each for each in loops_around(stack) if each in own or each in epoch_loops), None)
        return loop, own.get(loop, False)

    def moves_on(self, stack: Stack) -> None:
        """The script is sure to go on from here to the next iteration of its loop over epochs."""
        if self._broke_at_last(stack):
            self._iterations[self._latest].has_moved_on = True

    def state(self, stack: Stack) -> dict[str, Any]:
        saved = {name: self._saved(name, cursor, stack) for name, cursor in self.items()}
        places = {name: cursor.state() for name, cursor in saved.items() if cursor.epoch or cursor.position}
        opened = {name: each for name, each in self._iterations.items() if each.by_for and each.is_inside(stack)}
        uneven = any(a.body == b.body and a.pending != b.pending for a, b in combinations(opened.values(), 2))
        extras = {
            "open": [index for index, name in enumerate(sorted(places)) if name in opened],
            "single_use": [index for index, name in enumerate(sorted(places)) if name in self.names.single_use],
            "broke": self._broke_at_last(stack),
            "unresumable": "ahead" if self.ahead else "uneven" if uneven else "",
        }
        latest = self._latest if self._latest in places else ""
        return {"latest": latest, "places": places} | {name: value for name, value in extras.items() if value}

    def load(self, state: dict[str, Any], legacy: bool, same_environment: bool, strict: bool) -> None:
        self.strict = strict
        if reason := state.get("unresumable"):
            self.refuse(_UNRESUMABLE[reason])
        places = {name: Cursor.from_state(place, same_environment) for name, place in state["places"].items()}
        self.clear()
        self.update(places)
        self._iterations.clear()
        self.active, self._ran_out = None, set()
        self._interrupted = self._latest = state["latest"]
        self.loaded, self._legacy, self._overtaken, self.ahead = None if legacy else state, legacy, "", False
        names, self._broke = sorted(places), state["latest"] if state.get("broke") else ""
        self._open, single_use = ({names[index] for index in state.get(key, ())} for key in ("open", "single_use"))
        unfinished = {name for name in names if places[name].position}
        self.names.load(set(names), single_use, unfinished, {name for name in names if places[name].epoch == 1})

    def _saved(self, name: str, cursor: Cursor, stack: Stack) -> Cursor:
        """As a resumed script is to find it."""
        saved = replace(cursor, data="")
        if not (iteration := self._iterations.get(name)):
            return saved
        if iteration.by_for and iteration.body and iteration.steps and iteration.is_inside(stack):
            if iteration.is_counted is None:
                iteration.is_counted = draws.counts_to(iteration.steps, iteration.body)
            saved.stops_at_last |= iteration.is_counted
        if iteration.is_over(stack):
            at_last = cursor.position == iteration.steps
            saved.continued, saved.stops_at_last = True, at_last and iteration.is_alone
            if at_last or name in self.names.single_use:
                saved.next_epoch()
        elif iteration.digest_now and (iteration.is_inside(stack) or iteration is self.active):
            # Data that the script changes within an epoch is not compared on resuming.
            saved.data = cursor.data if iteration.digest_now() == cursor.data else ""
        return saved

    def _broke_at_last(self, stack: Stack) -> bool:
        """Whether the script has left a loop for the first time, at the last step, and is still in that epoch."""
        last = self._iterations.get(self._latest)
        if not last or not last.by_for or last.is_inside(stack) or last.is_over(stack):
            return False
        return last.cursor.position == last.steps and last.epochs is not None and last.epochs.holds(stack)

    def _zipped(self, iteration: Iteration) -> list[Iteration]:
        others = [each for each in self._iterations.values() if each is not iteration]
        return [each for each in others if each.began == iteration.began and each.status == "open"]

    def _report_other_loader(self, identity: LoaderIdentity) -> None:
        problem = f"the state was saved with a loader of [{self._interrupted}], and this one is of [{identity.name}]"
        if self[self._interrupted].position:
            raise ExactError(f"{problem}, so it cannot resume mid-epoch. {_FROM_AN_EPOCHS_END}. {_NAME_IT}")
        problem = f"{problem}, which starts at epoch {self[identity.name].epoch}"
        if (identity.in_outer_loop or self._legacy) and self._interrupted.startswith(f"{identity.kind} #"):
            self.refuse(f"{problem}. Give each of these loaders a name= of its own")
        elif not self[identity.name].epoch and self._interrupted not in self.names.single_use:
            warnings.warn(f"{problem}. {_NAME_IT}", stacklevel=4)


def _extent(loop: LoopStatement | None) -> tuple[int, int]:
    """Greater for a loop than for one inside it."""
    return (-len(loop.callers), len(loop.offsets)) if loop else (0, 0)
