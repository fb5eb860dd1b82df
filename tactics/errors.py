"""Errors that more than one layer raises."""


class InputError(ValueError):
    """A user's flag, file or table is wrong. The command line prints the message as one line."""


class TacticFailedError(RuntimeError):
    """One tactic did not compile, run or give the right answer. Others may still work."""
