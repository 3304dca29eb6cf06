"""The one exception that bad input raises."""


class PredictorError(ValueError):
    """A fault that the user can mend. The message is one line: the cause, then the mend."""

    def __str__(self) -> str:
        return super().__str__().replace("\n", "\\n")  # a quoted name or path may hold a line break
