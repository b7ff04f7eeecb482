"""Who saw which samples and streams, for the report's picture."""

from collections import Counter

from instep.analysis.audit.holdings import Holdings
from instep.analysis.audit.story import Pass, Story
from instep.records.seen import Lane

_MOST_SAMPLES, _MOST_STREAMS, _MOST_EPOCHS = 64, 16, 3


def lanes(told: list[Story]) -> list[Lane]:
    holdings, found = Holdings(told), []
    for story in told:
        epochs: Counter[str] = Counter()
        for each in story.passes:
            if each.role != "unused" and len(each.samples) and epochs[each.role] < _MOST_EPOCHS:
                samples, streams = _samples(each, holdings), _streams(each)
                found.append(Lane(each.rank, None, epochs[each.role], each.role, len(each.samples), samples, streams))
                epochs[each.role] += 1
    return found


def _samples(each: Pass, holdings: Holdings) -> list[int]:
    """An index stands for its content, or where that is not known, for its place in this very dataset."""
    samples, holding = each.samples[:_MOST_SAMPLES].tolist(), holdings.of(each)
    if each.loader.iterable:
        return samples
    contents = holding.contents if holding and not holding.ignores_index else {}
    dataset = next(iter(contents.values()), hash((each.rank, each.loader.source)))
    return [hash((contents[index],) if index in contents else (dataset, index)) for index in samples]


def _streams(each: Pass) -> list[int]:
    loading = [draw for draw in each.draws if draw.during != "sampler" and not draw.fresh and not each.loader.iterable]
    stepping = [draw for turn in each.turns for draw in turn.draws if draw.shape[:1] and draw.shape[0] in turn.sizes]
    return [draw.state for draw in (*loading, *stepping)][:_MOST_STREAMS]
