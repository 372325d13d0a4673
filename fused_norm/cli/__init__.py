"""The `fused-norm` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._core import devices
from . import _bench, _check, _info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fused-norm", description="LayerNorm and RMSNorm kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fused-norm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (_info, _check, _bench):
        command.add_parser(commands).set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        devices.backend_setting()
        return arguments.run(arguments)
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return 1
    except (RuntimeError, ValueError, OSError) as error:
        print(f"fused-norm: {error}", file=sys.stderr)
        return 1
