"""`pathways token`"""

import argparse
import sys

from pathways_plugin.cli import targets
from pathways_plugin.common import config
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import grpcio_client


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "add":
        user = messages.User(name=arguments.name, is_admin=arguments.admin)
        reply = _call(arguments, extensions.ADD_TOKEN_METHOD, user.SerializeToString())
        print(messages.NewToken.FromString(reply).token, flush=True)
        print(
            f"Give this token to {user.name}, for {config.TOKEN}. It cannot be shown again.",
            file=sys.stderr,
        )
    elif arguments.action == "revoke":
        user = messages.User(name=arguments.name)
        _call(arguments, extensions.REVOKE_TOKEN_METHOD, user.SerializeToString())
        print(f"Revoked the token of {user.name}, and ended their sessions.")
    else:
        users = messages.UserList.FromString(_call(arguments, extensions.USERS_METHOD, b"")).users
        width = max((len(user.name) for user in users), default=0)
        for user in users:
            print(f"{user.name:{width}}  {'admin' if user.is_admin else 'user'}")
        if not users:
            print("No users. `pathways token add NAME` adds one.", file=sys.stderr)


def _call(arguments: argparse.Namespace, method: str, request: bytes) -> bytes:
    command = f"token {arguments.action} {getattr(arguments, 'name', '')}".strip()
    with targets.named_in(arguments, command) as server:
        return grpcio_client.call(server, method, request, targets.TIMEOUT_SECONDS)
