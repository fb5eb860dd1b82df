"""Runs the command line in this process, and checks what it promises of every subcommand."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from autotune_model.cli.main import main


def run(*words):
    """The exit code, standard output and standard error."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), err.getvalue()


def text_of(*words):
    code, out, err = run(*words)
    assert code == 0, err
    return out


def json_of(*words):
    return json.loads(text_of(*words, "--json"))


def error_of(*words):
    """The one line that bad input gives."""
    code, out, err = run(*words)
    assert (code, out) == (2, "")
    [line] = err.splitlines()
    return line
