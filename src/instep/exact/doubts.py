"""What may be wrong with a resume, where the evidence does not suffice to refuse it."""

import warnings


class Doubts(dict[str, str]):
    """By their subjects. The start of the following epoch refuses the resume or clears them, as far as it can tell."""

    def report(self) -> None:
        """The run saves or ends."""
        while self:
            warnings.warn(
                f"this resumed run may not be bitwise identical to an uninterrupted one: {self.popitem()[1]}",
                stacklevel=1,
            )
