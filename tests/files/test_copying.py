"""`pathways cp`"""

import os
import random
import stat
import threading

import pytest
from blake3 import blake3
from forwarded_port import ForwardedPort
from lab import contents, write
from processes import wait_until

from pathways_plugin.files import copying, drafts

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

FILES = {"é a/b\n.bin": random.Random(0).randbytes(3 * 2**20 + 1), "empty": b"", "x" * 255: b"1"}
FILES[os.fsdecode(b"\xff")] = b"2"


def test_a_folder_goes_both_ways_and_only_once(laptop, tmp_path):
    write(source := laptop.folder / "data", FILES)
    write(tmp_path, {"blob": b"weights"})
    (source / "nothing").mkdir(0o700)
    (source / "empty").chmod(0o755)
    (source / "near").symlink_to(source / "empty")
    (source / "far").symlink_to(tmp_path / "blob")
    there = f"pathways://{laptop.folder.name}/in/data"
    assert "3.0 MiB sent" in laptop.pathways("cp", "data", there).succeeds().stdout
    (source / "é a/b\n.bin").touch()
    assert "0 B sent, and 3.0 MiB there" in laptop.pathways("cp", "data", there).succeeds().stdout
    laptop.pathways("cp", there, "back/").succeeds()
    assert contents(back := laptop.folder / "back/data") == FILES | {"far": b"weights"}
    assert (os.readlink(back / "near"), (back / "nothing").stat().st_mode) == ("empty", 0o40700)
    assert os.access(back / "empty", os.X_OK)


def test_a_file_goes_into_a_folder_and_replaces_one_of_its_size(laptop):
    (there := laptop.server.home / laptop.folder.name).mkdir()
    for text in ("one", "two"):
        laptop.write({"f": text})
        laptop.pathways("cp", "f", f"pathways://{there}").succeeds()
        assert contents(there) == {"f": text.encode()}
    laptop.pathways("cp", f"pathways://~/{there.name}/f", "g").succeeds()
    laptop.pathways("cp", "-r", "f", "g", f"pathways://{there}/both").succeeds()
    assert contents(there / "both") == {"f": b"two", "g": b"two"}


def start_a_large_copy(launch, laptop, port_class):
    """Returns once a part of it has arrived, through a port that holds back the rest."""
    launch.at_close.callback((port := port_class(laptop.server)).close)
    laptop.write({"big": (data := random.Random(0).randbytes(2**24))})
    there = laptop.server.home / laptop.folder.name
    words = "cp", "big", f"pathways://{there.name}/big"
    first = laptop.pathways(*words, JAX_BACKEND_TARGET=port.client["target"])
    wait_until(lambda: sum(map(len, contents(there).values())) >= 6 * 2**20)
    return first, words, there, data


class Stalling(ForwardedPort):
    def _deliver(self, data, target):
        if self.bytes_up < 2**23:
            target.sendall(data)


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_interrupted_copy_goes_on(launch, laptop, is_edited):
    first, words, there, data = start_a_large_copy(launch, laptop, Stalling)
    first.close()
    assert "big" not in contents(there)
    if is_edited:
        laptop.write({"big": (data := b"new" + data[3:])})
    said = laptop.pathways(*words).succeeds().stdout
    assert ("16.0 MiB sent" in said, contents(there) == {"big": data}) == (is_edited, True)


def test_two_copies_at_once_leave_one_whole_file(launch, laptop):
    go = threading.Event()

    class Pausing(ForwardedPort):
        def _deliver(self, data, target):
            assert self.bytes_up < 2**23 or go.wait(60)
            target.sendall(data)

    first, words, there, data = start_a_large_copy(launch, laptop, Pausing)
    assert "16.0 MiB sent" not in laptop.pathways(*words).succeeds().stdout
    go.set()
    first.succeeds()
    assert contents(there) == {"big": data}


def test_files_that_change_are_named_and_the_rest_is_copied(launch, laptop):
    class Meddling(ForwardedPort):
        def _deliver(self, data, target):
            if self.bytes_up > 2**20 and (laptop.folder / "d/b").exists():
                (laptop.folder / "d/b").unlink()
                with open(laptop.folder / "d/a", "ab") as log:
                    log.write(b"more")
            target.sendall(data)

    launch.at_close.callback((port := Meddling(laptop.server)).close)
    laptop.write({"d/a": bytes(2**25), "d/b": "b", "d/c": "c"})
    words = "cp", "d", f"pathways://{laptop.folder.name}"
    assert (
        "copied: a, b."
        in laptop.pathways(*words, JAX_BACKEND_TARGET=port.client["target"]).fails().stderr
    )
    assert (laptop.server.home / laptop.folder.name / "c").read_text() == "c"
    laptop.pathways(*words).succeeds()
    assert contents(laptop.server.home / laptop.folder.name) == contents(laptop.folder / "d")


@pytest.mark.parametrize("ending", ["/", "/f"])
def test_a_link_in_the_destination_is_replaced_and_not_written_through(laptop, ending):
    there = laptop.server.home / laptop.folder.name
    for top in (there, laptop.folder):
        write(top, {"blob": "old", "f": "new", "model/other": "", "private/x": ""})
        (top / "model/f").symlink_to("../blob")
        (top / "model/private").symlink_to("../model")
    laptop.pathways("cp", "f", f"pathways://{there}/model{ending}").succeeds()
    laptop.pathways("cp", f"pathways://{there}/f", f"model{ending}").succeeds()
    assert (
        "in the way"
        in laptop.pathways("cp", "private", f"pathways://{there}/model/").fails().stderr
    )
    for top in (there, laptop.folder):
        assert [(top / name).read_text() for name in ("blob", "model/f")] == ["old", "new"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["gone", "pathways://x"], "(on this machine): gone"),
        (["pathways://gone", "x"], f"(on the server {os.uname().nodename})"),
        (["a", "b"], "has to be a pathways:// path"),
        (["pathways://a", "pathways://b"], "has to be a pathways:// path"),
        (["pathways://../token", "x"], "the server's own tokens"),
        (["pathways://..", "x"], "the server's own tokens"),
    ],
)
def test_errors(laptop, words, said):
    assert said in laptop.pathways("cp", *words).fails().stderr
    assert contents(laptop.folder) == {}


def test_a_user_is_kept_to_their_own_folder(launch, laptop, tmp_path):
    ann, bob = laptop.add_user(launch, tmp_path), laptop.add_user(launch, tmp_path)
    ann.write({"d/f": "ann's"})
    ann.pathways("cp", "d", "pathways://d").succeeds()
    assert contents(ann.home) == {"d/f": b"ann's"}
    bob.write({"d/f": "bob's"})
    (bob.folder / "d/link").symlink_to(ann.home / "d")
    bob.pathways("cp", "d", "pathways://d").succeeds()
    (bob.home / "d/leak").symlink_to(ann.home / "d/f")
    for place in (f"../{ann.name}/d/f", ann.home / "d/f", "d/link/f", tmp_path / "elsewhere"):
        for words in ((f"pathways://{place}", "got"), ("d/f", f"pathways://{place}")):
            assert "on the server" in bob.pathways("cp", *words).fails().stderr
    assert "other users" in bob.pathways("cp", "pathways://d", "got").fails().stderr
    assert contents(ann.home) == {"d/f": b"ann's"} and not (bob.folder / "got").exists()
    laptop.pathways("cp", f"pathways://{ann.home}/d/f", "f").succeeds()


class Sender:
    """Lists what it is told to, and has the same three bytes for every file."""

    def __init__(self, rows):
        last = {"digest": blake3(b"new").hexdigest(), "size": 3, "is_steady": True}
        first = {"start": 0, "size": 3, "mtime_ns": 0}
        file = [(first, b""), ({}, b"new"), ({}, b""), (last, b"")]
        self._messages = iter([({"rows": rows}, b""), ({"rows": []}, b""), *file * len(rows)])

    def send(self, *data, **fields):
        pass

    def receive(self):
        return next(self._messages)

    def receive_pieces(self):
        return iter(lambda: self.receive()[1], b"")


FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR, stat.S_IFLNK


@pytest.mark.parametrize(
    "rows",
    [
        [["../outside/x", FILE, 3]],
        [["{outside}/x", FILE, 3]],
        [["planted/x", FILE, 3]],
        [["planted/made", FOLDER]],
        [["planted/x", LINK, 0, 0, "y"]],
        [["new", LINK, 0, 0, "{outside}"], ["new/x", LINK, 0, 0, "y"]],
        [["new", LINK, 0, 0, "{outside}"], ["new/x", FILE, 3]],
        [["file", FILE, 3]],
        [["part", FILE, 3]],
    ],
)
def test_no_name_or_link_leads_outside_the_destination(tmp_path, rows):
    write(outside := tmp_path / "outside", {"x": "old"})
    (destination := tmp_path / "destination").mkdir()
    (destination / "planted").symlink_to(outside)
    (destination / "file").symlink_to(outside / "x")
    os.symlink(outside / "x", drafts.usual_for(str(destination / "part")))
    rows = [[v.format(outside=outside) if isinstance(v, str) else v for v in row] for row in rows]
    try:
        copying.receive(Sender(rows), str(destination))
    except OSError as error:
        assert str(error)
    assert (os.listdir(outside), contents(outside)) == (["x"], {"x": b"old"})
