"""The `rmm-fx` script. It is outside the package so that it runs before torch is imported."""

from __future__ import annotations

import os
import signal
import sys


def main() -> None:
    # While torch imports or compiles, a KeyboardInterrupt may be swallowed or become another
    # error. The command has nothing to save, so it leaves on the spot.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)
    from rmm_fx import cli

    cli.main()


def _leave(*_: object) -> None:
    # Not print: the signal may have come in the middle of one. A terminal's line holds `^C`.
    os.write(2, b"\n" * sys.stderr.isatty() + b"rmm-fx: interrupted\n")
    os._exit(128 + signal.SIGINT)
