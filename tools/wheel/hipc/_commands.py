"""The commands that the wheel installs."""

import signal
import sys

from . import _native


def hipc() -> None:
    # The command sees to Ctrl-C itself. If that is to be ignored, Python has installed no handler.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["hipc", *sys.argv[1:]]))


def dump() -> None:
    try:
        from .dump import main
    except ModuleNotFoundError as error:
        sys.exit(f"error: hipc-dump needs {error.name}; `pip install 'hipc[dump]'` brings it")
    main()
