"""`pathways relay`, which a client runs through ssh to reach its private server again."""

import argparse
from typing import NoReturn

from pathways_plugin.front import relay


def run(arguments: argparse.Namespace) -> NoReturn:
    relay.reach_server(arguments.socket)
