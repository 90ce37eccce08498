class UserError(Exception):
    """Bad input or a failed run. The command prints the message and exits with 2."""
