"""Who sums which slice of a bucket, within a host and then between hosts. Nothing here communicates.

In a stage, each *owner* in a group of ranks gets one slice of every member's partial sums, and adds them as far as the
tree allows. The first stage's group is the host. Its owners go on to a second stage, each with the ranks that hold the
same slice on the other hosts. So a host sends its own sum once, however many ranks it has.
"""

from functools import lru_cache
from typing import NamedTuple

from instep.exact import tree
from instep.exact.tree import Hosts

Members = tuple[int, ...]  # ranks in ascending order, as in a process group

_PAIR = 2  # in a group of up to so many, what a rank sends is one block of memory without its own slice


class Stage(NamedTuple):
    """One rank's part. It has a row for each of the group's partial sums, member by member."""

    members: Members
    place: int  # this rank's, among the members
    owners: int  # how many of the first members get a slice
    is_pair: bool  # then a rank's own rows are not sent, and stay where they are
    sends: list[int]  # rows to each member
    receives: list[int]
    additions: list[tuple[list[int], list[int]]]  # in turn, rows and the rows that are added to them all at once
    sums: list[int]  # the rows that then hold the results, from the tree's left to its right


class Groups(NamedTuple):
    within: list[Members]  # one for each host, or one of all ranks if a single stage is enough
    between: list[Members]  # one for each slice

    @property
    def owners(self) -> int:
        """In each group of the first stage."""
        return min(map(len, self.within))

    @property
    def slices(self) -> int:
        """A bucket's length must be a multiple of this."""
        return self.owners * len(self.within)


@lru_cache(maxsize=8)
def groups(hosts: Hosts) -> Groups:
    within = tree.ranks_by_host(hosts)
    if len(within) in (1, len(hosts)):
        return Groups([tuple(range(len(hosts)))], [])
    return Groups(within, [tuple(sorted(ranks)) for ranks in zip(*within, strict=False)])


@lru_cache(maxsize=64)
def stages(shards: int, hosts: Hosts, rank: int) -> list[Stage | None]:
    """None stands for a second stage in which this rank has no part, on a host with more ranks than another."""
    layout, held = groups(hosts), tree.plan(shards, hosts).subtrees
    own = next(members for members in layout.within if rank in members)
    found: list[Stage | None] = [_stage(shards, own, rank, layout.owners, [held[each] for each in own])]
    if layout.between and own.index(rank) >= layout.owners:
        found.append(None)
    elif layout.between:
        members = layout.between[own.index(rank)]
        sums = {hosts[each[0]]: tree.merged(shards, _joined([held[one] for one in each])) for each in layout.within}
        found.append(_stage(shards, members, rank, len(members), [sums[hosts[each]] for each in members]))
    return found


def _stage(shards: int, members: Members, rank: int, owners: int, held: list[list[range]]) -> Stage:
    place, is_pair, leaves = members.index(rank), len(members) <= _PAIR, _joined(held)
    peers = [not (is_pair and each == place) for each in range(len(members))]
    sends = [len(held[place]) * (is_peer and each < owners) for each, is_peer in enumerate(peers)]
    receives = [len(trees) * (is_peer and place < owners) for trees, is_peer in zip(held, peers, strict=True)]
    rows, results = {leaf.start: row for row, leaf in enumerate(leaves)}, tree.merged(shards, leaves)
    additions = [
        ([rows[left] for left, _ in level], [rows[right] for _, right in level])
        for level in tree.levels(results, set(leaves))
    ]
    return Stage(members, place, owners, is_pair, sends, receives, additions, [rows[each.start] for each in results])


def _joined(held: list[list[range]]) -> list[range]:
    return [each for trees in held for each in trees]
