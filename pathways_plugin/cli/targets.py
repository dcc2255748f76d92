"""The server that a command is about."""

import argparse
import os

from pathways_plugin import address, config
from pathways_plugin.errors import SetupError


def named_in(arguments: argparse.Namespace) -> address.Address:
    target = arguments.target or os.environ.get(config.TARGET)
    if not target:
        raise SetupError(
            f"Name a server, as in `pathways {arguments.command} localhost:29000`, or set "
            f"{config.TARGET}."
        )
    return address.parse(target, "The target")
