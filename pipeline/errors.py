"""The failures that reach the user as a message, without a traceback."""


class UsageError(Exception):
    """Bad configuration or input (exit 2). The message names the cause, the place and the remedy."""


class JobError(Exception):
    """A foreseen failure that stops the job (exit 1), such as a full disk. The run can be resumed."""


class RowError(Exception):
    """A fault of one row, stored in its `error` column. The text must depend on the job alone."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


def require(holds: bool, key: str, value: object, wanted: str) -> None:
    """Refuse the value of a key or an option unless the condition holds."""
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}.")
