"""The file in which a server keeps its users. A line has a name, a role and a token's SHA-256."""

import os
import pathlib
import re
from collections.abc import Iterable

from pathways_plugin.common.credentials import Caller, write_privately
from pathways_plugin.common.errors import SetupError

NAME_PATTERN = r"\w[\w.@-]{0,63}"
NAME_RULE = "a name of up to 64 ASCII letters, digits and _.@-"

_LINE = re.compile(rf"({NAME_PATTERN})\s+(user|admin)\s+([0-9a-f]{{64}})", re.ASCII | re.IGNORECASE)
_HEADING = "# Name, role, SHA-256 of the token. `pathways token` rewrites this file.\n"
_MAX_BYTES = 2**22


def read(file: pathlib.Path) -> list[Caller]:
    try:
        with open(file, "rb") as opened:
            data, mode = opened.read(_MAX_BYTES + 1), os.fstat(opened.fileno()).st_mode
    except OSError as error:
        raise SetupError(f"Cannot read the users file {str(file)!r}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise SetupError(f"The users file {str(file)!r} is over 4 MiB. Is it the right file?")
    if mode & 0o002:
        raise SetupError(f"Anyone can write the users file {str(file)!r}. Run `chmod 600` on it.")
    users, seen = [], dict[str, int]()
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        where = f"Line {number} of the users file {str(file)!r}"
        if not (match := _LINE.fullmatch(line)):  # Not quoted, as it may hold a token by mistake.
            raise SetupError(
                f"{where} is not a name, `user` or `admin`, and 64 hexadecimal digits, in UTF-8. "
                "Mend or delete that line."
            )
        user = Caller(match[1], match[2].lower() == "admin", match[3].lower())
        for key in (f"name {user.name}", f"token {user.digest}"):
            if (first := seen.setdefault(key, number)) != number:
                raise SetupError(
                    f"{where} has the same {key.split()[0]} as line {first}. Keep one."
                )
        users.append(user)
    return users


def write(file: pathlib.Path, users: Iterable[Caller]) -> None:
    lines = [f"{user.name} {user.role} {user.digest}\n" for user in users]
    try:
        write_privately(file, "".join([_HEADING, *lines]))
    except OSError as error:
        raise SetupError(
            f"Cannot write the users file {str(file)!r}: {error.strerror}. The server has to be "
            "able to make files in its folder."
        ) from None
