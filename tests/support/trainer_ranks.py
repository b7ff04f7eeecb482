"""Runs a framework's job on forked ranks. The test's process imports the framework once, and runs nothing."""

import gc
import logging
import os
from concurrent.futures import ThreadPoolExecutor

from support.forked_ranks import on_ranks

OFFLINE = {"HF_HUB_OFFLINE": "1", "CI": "1"}  # without the second, TRL reports its use to the hub
SHARDS = 6
WORLD_SIZES = (1, 2, 3)


def each_rank(ranks, function, *arguments, on_main_thread=False, **options):
    def work():
        gc.freeze()  # the frameworks collect garbage at every start
        logging.disable(logging.WARNING)
        os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        os.environ.update(OFFLINE)
        if ranks == 1:
            for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
                del os.environ[name]
        if on_main_thread:  # the only one that has signal handlers
            return function(*arguments, **options)
        with ThreadPoolExecutor(1) as thread:  # so that Exact does not search the tests' frames for generators
            return thread.submit(function, *arguments, **options).result()

    return on_ranks(ranks, work, join=ranks > 1, seconds=120)


def result(ranks, function, *arguments, **options):
    """It must be equal on all ranks."""
    first, *others = each_rank(ranks, function, *arguments, **options)
    for other in others:
        assert other == first
    return first


def refusal(ranks, function, *arguments, **options):
    """What rank 0 raises. The others must raise too."""

    def work():
        from instep import ExactError

        try:
            function(*arguments, **options)
        except ExactError as error:
            return str(error)
        return ""

    messages = each_rank(ranks, work)
    assert all(messages), messages
    return messages[0]


def accumulation():
    return SHARDS // int(os.environ.get("WORLD_SIZE", 1))
