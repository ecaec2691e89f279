"""`python -m hipc` is the command."""

from ._commands import hipc

hipc()
