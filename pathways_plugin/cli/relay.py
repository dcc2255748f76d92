"""`pathways relay`, which a client runs through ssh to reach the user's own server."""

import argparse
from typing import NoReturn

from pathways_plugin.front import relay


def run(arguments: argparse.Namespace) -> NoReturn:
    relay.run(arguments.settings)
