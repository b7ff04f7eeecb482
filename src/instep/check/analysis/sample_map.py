"""Who saw which samples and streams, for the report's picture."""

from collections import Counter

import numpy as np

from instep.check.analysis.rank_trace import Pass, Story
from instep.check.data.analysis.sample_identity import Holdings
from instep.report.sample_map import Lane

_MOST_SAMPLES, _MOST_STREAMS, _MOST_EPOCHS = 64, 16, 3


def lanes(told: list[Story]) -> list[Lane]:
    holdings, found = Holdings(told), []
    for story in told:
        epochs: Counter[str] = Counter()
        for each in story.passes:
            if each.role != "unused" and len(each.samples) and epochs[each.role] < _MOST_EPOCHS:
                for worker, samples in _by_worker(each).items():
                    shown = _identities(samples[:_MOST_SAMPLES].tolist(), each, holdings)
                    streams = _streams(each, worker)
                    found.append(Lane(each.rank, worker, epochs[each.role], each.role, len(samples), shown, streams))
                epochs[each.role] += 1
    return found


def _by_worker(each: Pass) -> dict[int | None, np.ndarray]:
    """Workers take batches in turn."""
    workers = list(dict.fromkeys(batch.worker for batch in each.arrived))
    if len(workers) < 2:
        return {next(iter(workers), None): each.samples}
    if each.loader.iterable:
        owners = np.repeat([batch.worker or 0 for batch in each.arrived], [len(b.contents) for b in each.arrived])
    else:
        owners = np.arange(len(each.samples)) // max(each.batch_size, 1) % len(workers)
    return {worker: each.samples[owners == worker] for worker in workers}


def _identities(samples: list[int], each: Pass, holdings: Holdings) -> list[int]:
    """An index stands for its content, or where that is not known, for its place in this very dataset."""
    if each.loader.iterable:
        return samples
    holding = holdings.of(each)
    contents = holding.contents if holding and not holding.ignores_index else {}
    dataset = next(iter(contents.values()), hash((each.rank, each.loader.source)))
    return [hash((contents[index],) if index in contents else (dataset, index)) for index in samples]


def _streams(each: Pass, worker: int | None) -> list[int]:
    keys = {batch.key for batch in each.arrived if batch.worker == worker and not each.loader.iterable}
    loading = [draw for draw in each.draws if draw.during != "sampler" and not draw.fresh and draw.key in keys]
    turns = [] if worker else each.turns
    stepping = [draw for turn in turns for draw in turn.draws if draw.shape[:1] and draw.shape[0] in turn.sizes]
    return [draw.state for draw in (*loading, *stepping)][:_MOST_STREAMS]
