"""Builds the events of a `check` launch, with no process and no torch."""

import numpy as np

from instep.check import events
from instep.check.launch_events import Run
from instep.instrument.topology import GradientGroup, ModelLayout
from instep.report.places import Place


def at(line, source="", function=""):
    return Place("train.py", line, function, source)


def draw(state, shape, name="normal_", during="other", line=30, **fields):
    origin = events.Origin((at(1),), seeded=True)
    return events.RandomDraw("torch", name, at(line), state, shape, origin, during, None, False, **fields)


def run_of(world, build, groups=None):
    """`build(rank)` is given the `RankBuilder` of each rank. `groups` are DDP's; by default all ranks are in one."""
    ranks = [RankBuilder(number, world, groups or [range(world)]) for number in range(world)]
    for rank in ranks:
        build(rank)
    return Run.sort(rank.events for rank in ranks)


class RankBuilder:
    """A sample is a number, which stands for its index, its content and its row."""

    def __init__(self, number, world, groups):
        self.number, self.world = number, world
        group = next(tuple(each) for each in groups if number in each)
        self.events = [
            events.Born(str(number), number),
            events.Joined(number, world),
        ]
        self.events += [ModelLayout((GradientGroup(group),))] * (len(group) > 1)
        self._epochs = []

    def add(self, *more):
        self.events += more

    def loader(self, size, dataset_size=None, line=None, source="", contents=None, **fields):
        """It reads `size` samples of the one dataset, or of its own with these `contents`. The result is its number."""
        number, whole = len(self._epochs), dataset_size or size
        made = at(line or 10 + number, source)
        defaults = dict.fromkeys(("sampler_place", "split_place", "stream_place"))
        defaults |= dict.fromkeys(("iterable", "drops_last", "shuffles", "replacement", "partitions", "exact"), False)
        defaults |= {"maker": "", "members": 0 if whole == size else size, "source": 0, "stores_rows": True}
        defaults["source"] = dataset = 0 if contents is None else 1 + number
        self.add(events.LoaderInfo(number=number, stack=(made,), size=size, **defaults | fields))
        self.add(events.SampleDigests(dataset, whole, [*range(whole)], [*(contents or range(whole))]))
        self._epochs.append(0)
        return number

    def epoch(self, loader, samples, batch=4, trains=True):
        epoch, samples = self._epochs[loader], list(samples)
        self._epochs[loader] += 1
        self.add(events.PassBegan(loader, epoch, at(20)))
        for number, start in enumerate(range(0, len(samples), batch)):
            rows, key = samples[start : start + batch], events.BatchKey(loader, epoch, number)
            self.add(
                events.Indices(loader, epoch, np.array(rows, np.int64).tobytes(), 1, len(rows), False),
                events.Loaded(key, None, len(rows), rows),
                events.Delivered(key, hash(tuple(rows))),
            )
            self.train(rows) if trains else self.evaluate(rows)
        self.add(events.Indices(loader, epoch, b"", 0, 0, True), events.PassEnded(loader, epoch, False))

    def train(self, rows, *draws):
        rows, digest = list(rows), hash(tuple(rows))
        forward = events.Forward(at(21), False, [len(rows)], rows, digest)
        self.add(*draws, forward, events.Backward(at(22), digest), events.Stepped(at(23), 0, 0, 0))

    def evaluate(self, rows, source=""):
        rows = list(rows)
        forward = events.Forward(at(24, source), True, [len(rows)], rows, hash(tuple(rows)), rich=True)
        self.add(forward, events.Output(rows))
