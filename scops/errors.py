"""The one exception that stands for a user's mistake."""


class UserError(Exception):
    """Bad input. The command line prints its message alone and exits with status 2."""
