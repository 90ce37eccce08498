class UserError(Exception):
    """Bad input or a failed run. The command prints the message and exits with 2."""


def unforeseen(fault: Exception) -> str:
    """A traceback would exit with 1, which a pipeline reads as a failed gate."""
    return f"An input or a server's answer could not be used ({type(fault).__name__}: {str(fault)[:200]})."
