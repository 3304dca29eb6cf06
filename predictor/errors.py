"""The exceptions that bad input raises."""


class PredictorError(ValueError):
    """A fault that the user can mend. The message is one line: the cause, then the mend."""

    def __str__(self) -> str:
        return super().__str__().replace("\n", "\\n")  # a quoted name or path may hold a line break


class BadSetting(PredictorError):
    """Lies in one setting, which the server names as its client spelt it."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote inside one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
