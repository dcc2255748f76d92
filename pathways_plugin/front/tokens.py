"""The calls of `pathways token`. service.py lets only admins make them."""

import functools
from typing import Any

from absl import logging

from pathways_plugin.protocol import messages
from pathways_plugin.rpc.connection import Call
from pathways_plugin.server.session import Server


def add(server: Server, call: Call, user: Any) -> None:
    token = server.users.add(user.name, user.is_admin)
    role = "admin" if user.is_admin else "user"
    logging.info("The %s %r was added to %s by %s.", role, user.name, server.users.file, call.who)
    call.reply(messages.NewToken(token=token).SerializeToString())


def revoke(server: Server, call: Call, user: Any) -> None:
    revoked = [known for known in server.users.listed() if known.name == user.name]
    server.users.revoke(user.name)
    for caller in revoked:
        call.connection.after_batch(functools.partial(server.upload_caches.clear, caller))
    logging.info("The token of %r was revoked by %s.", user.name, call.who)
    call.reply(b"")


def list_users(server: Server, call: Call, request: Any) -> None:
    users = [{"name": user.name, "is_admin": user.is_admin} for user in server.users.listed()]
    call.reply(messages.UserList(users=users).SerializeToString())
