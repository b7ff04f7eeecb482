"""How the library refuses."""


class ExactError(RuntimeError):
    """Going on would make the result depend on the number of ranks or on a resume, or another rank has failed."""
