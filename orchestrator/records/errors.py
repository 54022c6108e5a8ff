"""The errors that reach a user as a message and an exit code, never as a traceback."""

import shlex


class SweepError(Exception):
    """Something outside the user's input failed, such as the backend or the disk."""

    exit_code = 1


class InputError(SweepError):
    """The sheet, config or command line is at fault. The message says where, what and the cure."""

    exit_code = 2


def spell_command(*words: object) -> str:
    """A `sweep` command for a message, fit to be pasted into a shell."""
    return shlex.join(["sweep", *map(str, words)])
