"""The one exception that bad input raises."""


class PredictorError(ValueError):
    """A fault that the user can mend. The message is one line: the cause, then the mend."""
