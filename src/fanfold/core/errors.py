"""The errors that fanfold raises. A failed agent is not one of them: it gives a receipt."""


class FanfoldError(Exception):
    """Something went wrong. The message says what, where, and what to do next."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class UsageError(FanfoldError):
    """Bad usage, input or base. Nothing was started."""


def needs_extra(extra: str) -> str:
    """The end of an error message: the name of a missing extra, and how to install it."""
    return (
        f"the `{extra}` extra. In your clone of fanfold: pipx install --force '.[{extra}]', "
        f"or in your own environment: pip install '.[{extra}]'"
    )
