"""The parts of torchrun that `instep run` stands on."""

import argparse

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import record

AGENT_SEAM = SimpleElasticAgent, "run"  # when this returns the workers have ended, and the agent's store is still up

SignalException = api.SignalException
parser = torchrun.get_args_parser
run = record(torchrun.run)


def validate(options: argparse.Namespace) -> None:
    """Raise ValueError for the values that torchrun would only reject with a traceback."""
    try:
        least, most = torchrun.parse_min_max_nnodes(options.nnodes)
    except RuntimeError as error:
        raise ValueError(error) from None
    if not 0 < least <= most:
        raise ValueError(f"--nnodes {options.nnodes} is not a number of nodes")
    if torchrun.determine_local_world_size(options.nproc_per_node) < 1:
        raise ValueError("--nproc-per-node must be at least 1")
    if options.max_restarts < 0:
        raise ValueError("--max-restarts must not be negative")


def takes_value(parser: argparse.ArgumentParser, flag: str) -> bool:
    """Flags may be abbreviated. One that is unknown or ambiguous is left for the parser to complain of."""
    known = parser._option_string_actions
    actions = {known[flag]} if flag in known else {action for name, action in known.items() if name.startswith(flag)}
    return bool(actions) and all(action.nargs != 0 for action in actions)
