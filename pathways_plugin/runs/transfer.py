"""Sends a project's files by their content. The server asks for those that it does not remember."""

import pathlib
import shutil
from collections.abc import Mapping

from pathways_plugin.common import cache_folder, config
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import invalid
from pathways_plugin.files import trees
from pathways_plugin.rpc.exchange import Exchange, in_pieces
from pathways_plugin.runs import manifest

_CACHE_BYTES = 2**31  # For each token.


def send(exchange: Exchange, files: manifest.Manifest, contents: Mapping[str, bytes]) -> None:
    exchange.send(files=files)
    if wanted := exchange.receive()[0]["wanted"]:
        exchange.send(sizes=[len(contents[digest]) for digest in wanted])
        exchange.send_pieces(in_pieces(b"".join(contents[digest] for digest in wanted)))


def receive(exchange: Exchange, caller: Caller) -> tuple[manifest.Manifest, dict[str, bytes]]:
    files = {
        trees.checked_name(name): (str(content), bool(is_executable))
        for name, (content, is_executable) in exchange.receive()[0]["files"].items()
    }
    digests = {content for content, _ in files.values() if not content.startswith(manifest.LINK)}
    if len(files) > manifest.MAX_FILES or not all(digest.isalnum() for digest in digests):
        raise invalid("The project's list of files is too long, or has a bad digest.")
    cache_folder.make_private(_folder(caller).parent)
    cache = cache_folder.CacheFolder(_folder(caller), _CACHE_BYTES, "file")
    contents = {digest: data for digest in digests if (data := cache.read(digest)) is not None}
    exchange.send(wanted=(wanted := sorted(digests - contents.keys())))
    if wanted:
        sizes, whole = exchange.receive()[0]["sizes"], bytearray()
        for piece in exchange.receive_pieces():
            if len(whole) + len(piece) > manifest.MAX_BYTES:
                raise invalid("The project is too large. Its files grew as they were read.")
            whole += piece
        for digest, size in zip(wanted, sizes, strict=True):
            contents[digest] = bytes(whole[:size])
            del whole[:size]
            if manifest.digest(contents[digest]) != digest:
                raise invalid("A file of the project does not match its digest.")
            cache.write(digest, contents[digest])
    return files, contents


def clear(caller: Caller) -> None:
    shutil.rmtree(_folder(caller), ignore_errors=True)


def _folder(caller: Caller) -> pathlib.Path:
    return config.cache_folder() / "projects" / (caller.token_id or "own")
