"""`run.verify`: one shard computed twice, by different ranks and after different shards, must give the same bits."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from instep.exact.control_channel import ControlChannel
from instep.exact.errors import SharedError, some
from instep.library.fingerprint import fingerprint


class ShardDigests(NamedTuple):
    shard: int
    repeated: bool
    data: str
    row: Any  # the loss and statistics: a tensor while the shard runs, then its fingerprint
    gradients: dict[str, str]


class ShardVerifier:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._digests: list[ShardDigests] = []

    def observe(
        self, shard: int, batch: Any, row: Any, receive: Callable[[int, Tensor], None] | None
    ) -> Callable[[int, Tensor], None]:
        """A receiver that notes each gradient and hands it on. A repeated shard has nobody to hand it to."""
        data = ""
        with suppress(TypeError):  # a batch of an unknown type is still compared by what it leads to
            data = fingerprint(batch)
        digests = ShardDigests(shard, receive is None, data, row, {})
        self._digests.append(digests)

        def note(index: int, gradient: Tensor) -> None:
            name = self._names[index]
            digests.gradients[name] = fingerprint(digests.gradients.get(name), gradient)
            if receive:
                receive(index, gradient)

        return note

    def compare(self, channel: ControlChannel, step: int, cause: str) -> None:
        """After `synchronize`. `cause` is the likely one, if any is known."""
        everyone = channel.collect([digests._replace(row=fingerprint(digests.row)) for digests in self._digests])
        all_digests = [(rank, digests) for rank, own in enumerate(everyone) for digests in own]
        originals = {digests.shard: (rank, digests) for rank, digests in all_digests if not digests.repeated}
        for rank, again in all_digests:
            owner, first = originals[again.shard]
            if difference := _difference(first, again):
                raise SharedError(
                    f"shard {again.shard} of step {step} gave a different result when rank {rank} repeated it after "
                    f"rank {owner}: {cause if cause and first.data == again.data else difference}"
                )


def _difference(first: ShardDigests, again: ShardDigests) -> str | None:
    if first.data != again.data:
        return (
            "its data differs. The dataset or collate_fn keeps state, differs by rank, or draws from a generator that "
            "it creates unseeded: use torch's, numpy's or Python's global generator there"
        )
    if first.row != again.row:
        return (
            "the data is equal and the loss is not. The model or the loop keeps state from shard to shard (a "
            "counter, a cache, a generator of its own), reads the rank, or has a nondeterministic kernel (see "
            "`instep doctor`)"
        )
    if names := [
        name for name in first.gradients | again.gradients if first.gradients.get(name) != again.gradients.get(name)
    ]:
        return (
            f"the loss is equal, and the gradients of {some(names)} are not. Look in the backward pass just before "
            "the first of them for hidden state or a nondeterministic kernel (see `instep doctor`)"
        )
    return None
