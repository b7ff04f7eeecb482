"""Who saw which samples and streams, for the report's picture."""

from collections import Counter

import numpy as np

from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis.sample_identity import SampleIdentity
from instep.report.sample_map import ProcessEpoch

_MOST_SAMPLES, _MOST_STREAMS, _MOST_EPOCHS = 64, 16, 3


def lanes(traces: list[RankTrace]) -> list[ProcessEpoch]:
    identity, found = SampleIdentity(traces), []
    for trace in traces:
        epochs: Counter[str] = Counter()
        for each in trace.passes:
            if each.role != "unused" and len(each.samples) and epochs[each.role] < _MOST_EPOCHS:
                for worker, samples in _by_worker(each).items():
                    shown = _identities(samples[:_MOST_SAMPLES].tolist(), each, identity)
                    streams = _streams(each, worker)
                    found.append(
                        ProcessEpoch(each.rank, worker, epochs[each.role], each.role, len(samples), shown, streams)
                    )
                epochs[each.role] += 1
    return found


def _by_worker(each: LoaderPass) -> dict[int | None, np.ndarray]:
    """Workers take batches round-robin."""
    workers = list(dict.fromkeys(batch.worker for batch in each.arrived))
    if len(workers) < 2:
        return {next(iter(workers), None): each.samples}
    if each.loader.iterable:
        owners = np.repeat([batch.worker or 0 for batch in each.arrived], [len(b.contents) for b in each.arrived])
    else:
        owners = np.arange(len(each.samples)) // max(each.batch_size, 1) % len(workers)
    return {worker: each.samples[owners == worker] for worker in workers}


def _identities(samples: list[int], each: LoaderPass, identity: SampleIdentity) -> list[int]:
    """An index stands for its content, or where that is not known, for its place in this very dataset."""
    if each.loader.iterable:
        return samples
    digests = identity.of(each)
    contents = digests.contents if digests and not digests.ignores_index else {}
    dataset = next(iter(contents.values()), hash((each.rank, each.loader.source)))
    return [hash((contents[index],) if index in contents else (dataset, index)) for index in samples]


def _streams(each: LoaderPass, worker: int | None) -> list[int]:
    keys = {batch.key for batch in each.arrived if batch.worker == worker and not each.loader.iterable}
    loading = [draw for draw in each.draws if draw.during != "sampler" and not draw.fresh and draw.key in keys]
    iterations = [] if worker else each.iterations
    stepping = [
        draw
        for iteration in iterations
        for draw in iteration.draws
        if draw.shape[:1] and draw.shape[0] in iteration.sizes
    ]
    return [draw.state for draw in (*loading, *stepping)][:_MOST_STREAMS]
