"""Tells the judge where in a split model each parameter lies, so that it can tell copies from shards."""

from collections.abc import Sequence

import torch

from instep.guard.events import OptimizerLayout, PossibleCopy
from instep.guard.in_rank.backward import FirstGraph
from instep.guard.in_rank.models import ModelTracker
from instep.instrument.exchanges import ExchangeProbe
from instep.instrument.journal import OnFailure
from instep.instrument.topology import Exchange, Ranks, connected, stage_peers
from instep.torch_compat import modules, sharding

_ROOT = 0  # the node that stands for the loss


class LayoutRecorder:
    """Follows one job until its first optimizer step."""

    def __init__(self, models: ModelTracker, graphs: list[FirstGraph], on_failure: OnFailure) -> None:
        self._models, self._graphs = models, graphs
        self._meshes: dict[object, Ranks] = {}
        self._exchanges: list[Exchange] = []
        self.probe = ExchangeProbe(self._exchanges.append, on_failure)

    @property
    def is_model_parallel(self) -> bool:
        return any(each.carries == "activations" for each in self._exchanges) or bool(stage_peers(self._exchanges))

    def declared_ranks(self, parameter: torch.Tensor) -> Ranks:
        """Those among which DDP or a DTensor's placements say who holds the same values."""
        if (mesh := getattr(parameter, "device_mesh", None)) is not None and mesh not in self._meshes:
            self._meshes[mesh] = sharding.mesh_ranks(parameter)
        wrapper = self._models.registry.wrapper_of(parameter)
        return self._meshes.get(mesh) or (wrapper.ranks if wrapper else ())

    def layout(self, sets: dict[int, list[torch.Tensor]], declared: Sequence[Ranks]) -> OptimizerLayout:
        """`sets` are the parameters of each replica set whose copies are to be learnt, by its key."""
        activations = [each for each in self._exchanges if each.carries == "activations"]
        layout = OptimizerLayout(
            by_hand=[*{each.ranks for each in activations if each.library != "dtensor"}],
            by_dtensor=[*{each.ranks for each in activations if each.library == "dtensor"}],
            stages=sorted(stage_peers(self._exchanges)),
            declared=[*dict.fromkeys(((), *declared))],
        )
        regions, layout.outer = self._regions() if sets else ({}, [])
        owners = self._models.owners() if sets else {}
        for key, parameters in sets.items():
            layout.parameters[key] = [
                PossibleCopy(
                    shape=tuple(sharding.local_part(each).shape),
                    declared=layout.declared.index(self.declared_ranks(each)),
                    region=regions.get(id(each)),
                    is_alone=id(each) in owners and _holds_only_vectors(owners[id(each)][1]),
                )
                for each in parameters
            ]
            if layout.stages:
                described = zip(
                    layout.parameters[key], parameters, self._models.describe(parameters, True), strict=True
                )
                for copy, each, parameter in described:
                    if id(each) in owners and isinstance(owners[id(each)][1], torch.nn.Embedding):
                        copy.embedding = parameter
        return layout

    def _regions(self) -> tuple[dict[int, int], list[int]]:
        """The region of each parameter by its id, and those that both hold the loss and feed a collective."""
        regions: dict[int, int] = {}
        outer, first = [], 0
        for graph, base, leaves in self._graphs:
            # A function that takes a parameter computes as well as communicates, so it may lie among shards.
            cuts = {
                node
                for node, number in enumerate(graph.sequence)
                if number is not None and number + base in self.probe.nodes and node in graph.targets
                if leaves.keys().isdisjoint(graph.edges[node])
            }
            kept = [node for node in range(len(graph.edges)) if node not in cuts]
            groups = connected(kept, ([node, *graph.edges[node]] for node in kept))
            regions = {leaf: first + groups[node][0] for node, leaf in leaves.items()} | regions
            if any(groups.get(node, (None,))[0] == _ROOT for cut in cuts for node in graph.edges[cut]):
                outer.append(first + _ROOT)
            first += len(graph.edges)
        return regions, outer


def _holds_only_vectors(module: torch.nn.Module) -> bool:
    shapes = {each.shape for each in modules.own_parameters(module).values() if each is not None}
    return next(module.children(), None) is None and len(shapes) == 1 and len(*shapes) == 1
