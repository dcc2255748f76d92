"""The `pathways` command's arguments. Each command is a module, imported only when it runs."""

import argparse
import importlib
import sys
from typing import Any, NoReturn

from pathways_plugin.common import versions
from pathways_plugin.common.errors import SetupError

_A_DAYS_WORK = """\
a day's work from a laptop:
  export JAX_PLATFORMS=proxy JAX_BACKEND_TARGET=ssh://gpubox
  python train.py                             here, with the box's devices
  pathways cp data pathways://data            put data or weights on the box
  pathways run --detach -- python train.py    there, even with the lid closed
  pathways status                             what runs, and what has run
  pathways logs 7 --follow                    the output of run 7
  pathways cp pathways://PATH results         bring results back
"""


def main() -> NoReturn:
    name = "pathways"
    try:
        versions.check_operating_system()
        arguments = _parse(sys.argv[1:])
        name += f" {arguments.command}"
        importlib.import_module(f"pathways_plugin.cli.{arguments.command}").run(arguments)
    except SetupError as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _parse(words: list[str]) -> argparse.Namespace:
    """argparse would drop a `--` from a run's command, and take its first word for the target."""
    if words[:1] != ["run"]:
        return _parser().parse_args(words)
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = (parser := _parser()).parse_known_args(words[:end])
    if unknown and end < len(words):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.words = words[end + 1 :]
    return arguments


def _parser() -> argparse.ArgumentParser:
    # These modules are imported late, as they fail to import on Windows.
    from pathways_plugin.cli import scheduler_flags, serve_flags, values

    parser = argparse.ArgumentParser(
        prog="pathways",
        description="Use another machine's devices from JAX programs, or serve this one's.",
        epilog=_A_DAYS_WORK,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def about_a_server(name: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text)
        _add_target(command)
        return command

    _add_run(
        commands.add_parser("run", help="run a command beside the devices", allow_abbrev=False)
    )
    logs = about_a_server("logs", "show a run's output")
    number = values.whole_number(1, 2**63)
    logs.add_argument("number", type=number, metavar="NUMBER", help="as in `pathways status`")
    logs.add_argument(
        "-f", "--follow", action="store_true", help="go on to its end, and exit with its status"
    )
    cp = commands.add_parser(
        "cp",
        help="copy a file or a folder to or from the server",
        description="One side is a pathways:// path, on $JAX_BACKEND_TARGET. It skips what "
        "is there already, and goes on where an earlier copy stopped.",
    )
    cp.add_argument(
        "-r", "-R", action="store_true", help="changes nothing: folders always go whole"
    )
    cp.add_argument("sources", nargs="+", metavar="SOURCE")
    cp.add_argument("destination", metavar="DESTINATION", help="with a final /, it goes inside")

    serve_flags.add_to_serve(commands.add_parser("serve", help="run a server", allow_abbrev=False))
    serve_flags.add_to_worker(commands.add_parser("worker", help="join a head", allow_abbrev=False))

    # For ssh:// clients, so it is not in the help.
    commands.add_parser("relay").add_argument("settings", nargs="?", default="")

    scheduler_flags.add_to_slurm(
        commands.add_parser(
            "slurm", help="run a program on a Slurm job's nodes", allow_abbrev=False
        )
    )
    scheduler_flags.add_to_kubernetes(
        commands.add_parser("kubernetes", help="print a JobSet for a cluster")
    )

    status = about_a_server("status", "show a server's devices, sessions and runs")
    status.add_argument("--json", action="store_true", help="print JSON instead of a table")
    status.add_argument("--watch", action="store_true", help="show it again each second")
    status.add_argument(
        "--ready", action="store_true", help="only exit, with status 1 unless it takes new sessions"
    )

    kill = about_a_server("kill", "end a session or a run")
    kill.add_argument("session", type=number, metavar="SESSION", help="its number, or a run's")

    about_a_server("clear", "delete what a server keeps of your uploads")

    profile = about_a_server("profile", "trace a running server's workers")
    profile.add_argument(
        "--seconds", type=values.seconds(0.001), default=5, metavar="N", help="default: 5"
    )
    profile.add_argument("--out", required=True, metavar="DIR", help="where to write the profile")

    check = commands.add_parser("check", help="test this machine's devices, or a running server")
    check.add_argument(
        "target", nargs="?", metavar="TARGET", help="default: $JAX_BACKEND_TARGET, or start servers"
    )
    check.add_argument("--platform", type=str.lower, help="default: what plain JAX would pick")
    check.add_argument("--checkpoints", metavar="DIR", help="a folder that the server sees too")
    check.add_argument("--logs", metavar="DIR", help="keep the output of every process there")

    _add_token(commands.add_parser("token", help="add, revoke and list a server's users"))
    return parser


def _add_target(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", nargs="?", metavar="TARGET", help="default: $JAX_BACKEND_TARGET")


def _add_run(run: argparse.ArgumentParser) -> None:
    run.usage = "%(prog)s [TARGET] [--detach] [--with NAME] [--env NAME[=VALUE]] -- COMMAND..."
    run.description = (
        "Sends this project to the server, installs its packages there, and runs COMMAND. Its "
        "output and exit status are this command's. A broken link does not end it."
    )
    _add_target(run)
    run.add_argument("--detach", action="store_true", help="print its number, and leave it running")
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME"}
    run.add_argument("--with", dest="packages", help="a package beside the project's", **repeated)
    run.add_argument("--env", help="a variable to send, or NAME=VALUE", **repeated)


def _add_token(token: argparse.ArgumentParser) -> None:
    from pathways_plugin.cli import values
    from pathways_plugin.common import users_file

    actions = token.add_subparsers(dest="action", required=True, metavar="ACTION")
    add = actions.add_parser("add", help="let a user in, and print their token")
    revoke = actions.add_parser("revoke", help="shut a user out, and end their sessions")
    name = values.matching(users_file.NAME_PATTERN, users_file.NAME_RULE)
    for action in (add, revoke):
        action.add_argument("name", type=name, metavar="NAME")
    add.add_argument(
        "--admin", action="store_true", help="with all the rights of the server's token"
    )
    for action in (add, revoke, actions.add_parser("list", help="show the users")):
        _add_target(action)
