"""The shapes of the job's parameters, by which a copy or an average of the weights is told from other tensors."""

import math
from collections.abc import Iterable

Shape = tuple[int, ...]


class Parameters:
    def __init__(self) -> None:
        self._shapes: set[Shape] = set()  # each sorted, so that a transposed matrix matches
        self._totals: set[int] = set()  # the size of each model as one flat vector
        self._by_hand: set[Shape] = set()
        self.unread: set[Shape] = set()  # of weights without an optimizer, that nothing has read since backward

    def add_model(self, shapes: Iterable[Shape]) -> None:
        shapes = list(shapes)
        self._shapes.update(tuple(sorted(shape)) for shape in shapes)
        self._totals.add(sum(map(math.prod, shapes)))

    def will_be_updated_by_hand(self, shapes: list[Shape]) -> None:
        if not self._by_hand.issuperset(shapes):
            self._by_hand.update(shapes)
            self.add_model(shapes)
        self.unread = set(shapes)

    def match(self, shape: Shape) -> bool:
        """Whether a parameter has that shape, or a whole model that size."""
        return tuple(sorted(shape)) in self._shapes or math.prod(shape) in self._totals

    def match_surely(self, shape: Shape) -> bool:
        """A vector may be as long as a bias by chance."""
        return shape in self._by_hand or (self.match(shape) if len(shape) > 1 else math.prod(shape) in self._totals)
