"""Chooses a `pathways`, has one installed if need be, and becomes it."""

import os
import sys

from pathways_plugin.link.install.host import console, ready

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BY_HAND = "You can also install it there yourself, and name it in PATHWAYS_SSH_COMMAND."


def main(request: "dict[str, Any]", sources: "dict[str, str]") -> None:
    """`sources` has the modules that can be imported."""
    try:
        program = _choose(request, sources)
    except console.Refusal as refusal:
        lack = f"{console.HOST} has no working `pathways` on its path, and none could be installed."
        console.tell_client(refusal=f"{lack} {refusal}\n{_BY_HAND}")
        sys.exit(1)
    console.tell_client(program=os.fsencode(program))
    os.execv(program, [program, *request["arguments"]])


def _choose(request: "dict[str, Any]", sources: "dict[str, str]") -> str:
    paths = (os.path.abspath(os.path.join(folder, "pathways")) for folder in os.get_exec_path())
    found = next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")
    if not found:
        return _private(request, sources)
    from pathways_plugin.link.install.host import survey

    has, wanted = survey.versions_of(found), "jax {jax} and protocol {protocol}".format(**request)
    if has == wanted:
        return found
    where = f"{found} on {console.HOST}"
    try:
        return _private(request, sources, f"{where} has {has}" if has else f"{where} does not work")
    except console.Refusal as refusal:
        if not has:
            raise
        details, _, reason = str(refusal).rpartition("\n")
        console.say(details)
        console.say(f"using {where}, though it has {has}, not {wanted}. {reason}")
        return found


def _private(request: "dict[str, Any]", sources: "dict[str, str]", why: str = "") -> str:
    if request["off"]:
        raise console.Refusal(f"{request['off']} to have it installed.")
    environment = ready.recall(request["stamp"])
    if not environment:
        import json

        console.tell_client(send_installer=True)
        line = sys.stdin.readline()
        if not line.endswith("\n"):
            sys.exit(1)
        request.update(json.loads(line))
        sources.update(request["sources"])
        from pathways_plugin.link.install.host import installer

        environment = installer.find_or_make(request, why)
    return f"{environment}/pathways"
