"""What goes wrong in a way that a user can mend, and how that is said."""

import re


class UserError(Exception):
    """Bad input or a failed run. The command prints the message and exits with 2."""


class ServerLost(UserError):
    def __init__(self, message: str, retries: int = 0) -> None:
        super().__init__(message)
        self.retries = retries


def unforeseen(fault: Exception) -> str:
    """A traceback would exit with 1, which a pipeline reads as a failed gate."""
    return f"An input or a server's answer could not be used ({type(fault).__name__}: {str(fault)[:200]})."


def without_secrets(message: str) -> str:
    """For an address that was given in another's place, or that a node's own error holds."""
    return re.sub(r"(https?:[/\\]+)(?!USER:)(?:\S*:\S*@)?([^\s?]*)(?:\?\S+)?", r"\1\2", message)
