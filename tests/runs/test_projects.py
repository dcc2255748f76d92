"""What is sent of a project, and what happens to it and to runs' outputs on the server."""

import os
import pathlib
import shutil
import signal

import lab
import pytest
from forwarded_port import ForwardedPort
from lab import contents, git, write
from processes import wait_until

from pathways_plugin.common.errors import SetupError
from pathways_plugin.runs import folders, manifest, project

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

MESSY = {
    "träin it.py": "",
    "données/a b.txt": "",
    "-dash\nline": "",
    os.fsdecode(b"\xff.txt"): "",
    ".gitignore": b"\xef\xbb\xbf*.log\r\n/out/\r\n",
    "sub/.gitignore": "!kept.log\nsecret",
    "sub/kept.log": "",
    "sub/out/x": "",
}
LEFT_OUT = ["a.log", "out/x", "sub/secret", "env/pyvenv.cfg", "env/lib/x.py", "__pycache__/x.pyc"]


@pytest.mark.parametrize("kind", ["repository", "no repository", "no git"])
def test_what_git_would_not_ignore_is_found(tmp_path, monkeypatch, kind):
    write(tmp_path, MESSY | dict.fromkeys(LEFT_OUT, ""))
    os.mkfifo(tmp_path / "pipe")
    if kind != "no repository":
        git(tmp_path, "init")
    if kind == "no git":
        monkeypatch.setenv("PATH", "")
    assert project.read(tmp_path).files.keys() == MESSY.keys()


def test_gits_own_knowledge_counts(tmp_path):
    write(tmp_path, {"lib/a.py": "", "lib/.gitignore": "built", "top/.gitignore": "*.log"})
    write(top := tmp_path / "top", {"tracked.log": "", "deleted": "", "private": "", "in/x": ""})
    git(tmp_path / "lib", "init")
    git(tmp_path / "lib", "add", ".")
    git(tmp_path / "lib", "commit", "-m", "x")
    git(top, "init")
    git(top, "submodule", "add", tmp_path / "lib", "third party")
    git(top, "add", "-f", "tracked.log", "deleted")
    (top / "deleted").unlink()
    write(top, {".git/info/exclude": "private", "third party/built": "", "third party/new.py": ""})
    assert project.find_root(top / "in") == top
    assert project.read(top).files.keys() == {
        *(".gitignore", ".gitmodules", "tracked.log", "in/x"),
        *(f"third party/{name}" for name in (".gitignore", "a.py", "new.py")),
    }


def test_the_root_without_git_and_in_an_ignored_folder(tmp_path, monkeypatch):
    write(tmp_path, {"a/requirements.txt": "", "a/b/x": "", "c/.gitignore": "d\n.env"})
    write(tmp_path, {"c/d/x": "", "c/d/.env": "secret"})
    git(tmp_path / "c", "init")
    assert project.find_root(tmp_path / "a/b") == tmp_path / "a"
    assert project.read(project.find_root(tmp_path / "c/d")).files.keys() == {"x"}
    monkeypatch.setenv("HOME", str(tmp_path / "a"))
    assert project.find_root(tmp_path / "a/b") == tmp_path / "a/b"
    with pytest.raises(SetupError, match="keys and settings"):
        project.read(tmp_path / "a")


def test_a_file_that_goes_as_the_project_is_read_is_left_out(tmp_path):
    write(tmp_path, {"kept": ""})
    assert project.read_files(tmp_path, ["gone", "kept"]).files.keys() == {"kept"}


def test_a_large_folder_is_refused_before_any_server_is_asked(laptop):
    laptop.write({"small.py": "", "data/big.bin": ""})
    os.truncate(laptop.folder / "data/big.bin", 2**36)
    said = laptop.pathways("run", "127.0.0.1:9", "--", "true").fails().stderr
    assert "64.0 GiB  data/big.bin" in said and ".gitignore" in said


def test_names_links_and_modes_arrive(launch, lab_server, tmp_path):
    laptop = lab.Laptop(launch, lab_server, tmp_path, name="mon projet é")
    laptop.write(MESSY | {"sub/go.sh": "#!/bin/sh\ncat near absolute; pwd", "shared/x": "x"})
    (laptop.folder / "sub/go.sh").chmod(0o755)
    (laptop.folder / "sub/near").symlink_to("../shared/x")
    (laptop.folder / "sub/absolute").symlink_to(laptop.folder / "shared/x")
    (tmp_path / "key").write_text("secret")
    (laptop.folder / "outside").symlink_to("../key")
    git(laptop.folder, "init")
    run = laptop.run("./go.sh", inside="sub").succeeds()
    assert run.stdout == f"xx{laptop.there}/sub\n"
    assert "outside is a link to ../key, which" in run.stderr
    assert contents(laptop.there).keys() == {*MESSY, "sub/go.sh", "shared/x"}
    assert os.readlink(laptop.there / "sub/absolute") == "../shared/x"


def test_a_rerun_sends_only_the_edits(launch, laptop):
    launch.at_close.callback((port := ForwardedPort(laptop.server)).close)
    laptop.write({"big": os.urandom(2**22), "main.py": "import a", "a.py": "print(1)"})
    through = {"JAX_BACKEND_TARGET": port.client["target"]}
    assert laptop.run("python", "main.py", **through).succeeds().stdout == "1\n"
    first = port.bytes_up
    laptop.write({"a.py": "print(2)"})
    (laptop.folder / "big").rename(laptop.folder / "moved")
    assert laptop.run("python", "main.py", **through).succeeds().stdout == "2\n"
    assert first > 2**22 and port.bytes_up - first < 2**14
    assert set(os.listdir(laptop.there)) - {"__pycache__"} == {"a.py", "main.py", "moved"}


def test_what_a_run_wrote_stays(laptop):
    laptop.write({"notes": "sent\n", "old/code.py": ""})
    laptop.run(
        "sh", "-c", "mkdir out; echo 1 > out/x; echo more >> notes; echo 2 > old/y"
    ).succeeds()
    laptop.write({"out/x": "the laptop's"})
    (laptop.folder / "notes").unlink()
    (laptop.folder / "old/code.py").unlink()
    assert "`pathways run -- rm out/x`" in laptop.run("true").succeeds().stderr
    assert contents(laptop.there) == {"out/x": b"1\n", "notes": b"sent\nmore\n", "old/y": b"2\n"}
    laptop.run("rm", "out/x").succeeds()
    assert laptop.run("cat", "out/x").succeeds().stdout == "the laptop's"


def test_a_side_run_can_start_in_a_folder_that_has_no_code(laptop):
    laptop.write({"requirements.txt": ""})
    (laptop.folder / "empty").mkdir()
    first = laptop.run("sh", "-c", "echo; sleep 100", inside="empty")
    first.read_line()
    laptop.write({"edit": ""})
    laptop.run("touch", "made", inside="empty").succeeds()
    assert (laptop.there / "empty/made").exists()
    first.popen.send_signal(signal.SIGINT)
    assert first.wait() == 130


def test_two_projects_of_one_name_share_nothing(launch, laptop, tmp_path):
    other = lab.Laptop(launch, laptop.server, tmp_path / "elsewhere", name=laptop.folder.name)
    laptop.run("touch", "checkpoint").succeeds()
    assert other.run("ls").succeeds().stdout == ""
    assert laptop.run("ls").succeeds().stdout == "checkpoint\n"


def test_a_run_keeps_its_code_while_later_ones_have_edits(laptop):
    wait = "mkdir -p out; touch out/first; until [ -e out/go ]; do sleep 0.05; done; python -m late"
    laptop.write({"late.py": "print('old')"})
    number = laptop.detach("sh", "-c", wait)
    wait_until((laptop.there / "out/first").exists)
    laptop.write({"late.py": "print('new')"})
    second = laptop.run("sh", "-c", "python -m late; ls out; echo > new; touch out/go").succeeds()
    assert second.stdout == "new\nfirst\n"
    assert laptop.pathways("logs", number, "--follow").succeeds().stdout == "old\n"
    assert laptop.run("sh", "-c", "python -m late; ls new").succeeds().stdout == "new\nnew\n"
    assert not list(laptop.there.parent.glob(f"{laptop.there.name}.run*"))


class Server:
    """The server's side alone, with this process standing for every run."""

    def __init__(self, folder):
        self.projects, self.main = str(folder / "projects"), folder / "projects/p"

    def take(self, run, files):
        data = {manifest.digest(text.encode()): text.encode() for text in files.values()}
        listed = {
            name: (t if t.startswith(manifest.LINK) else manifest.digest(t.encode()), False)
            for name, t in files.items()
        }
        return pathlib.Path(
            folders.take(self.projects, "/p", listed, data, self._name(run), run)[1]
        )

    def release(self, run):
        return folders.release(self.projects, "/p", self._name(run))

    def _name(self, run):
        return f"another-machine {run} 0"


@pytest.mark.parametrize(
    "files",
    [
        {"../../outside/x": "new"},
        {"{outside}/x": "new"},
        {"a/../../../outside/x": "new"},
        {"link": manifest.LINK + "{outside}", "link/x": "new"},
        {"planted/x": "new", "planted/deeper/y": "new"},
        {"file": "new"},
        {},
    ],
)
def test_no_name_or_link_leads_outside(tmp_path, files):
    write(outside := tmp_path / "outside", {"x": "old"})
    (server := Server(tmp_path)).take(1, {"planted/x": "old"})
    (server.main / "planted").rename(server.main / "moved")
    (server.main / "planted").symlink_to(outside)
    (server.main / "file").symlink_to(outside / "x")
    (server.main / ".pathways-draft").symlink_to(outside / "x")
    server.release(1)
    try:
        server.take(
            2, {n.format(outside=outside): t.format(outside=outside) for n, t in files.items()}
        )
    except OSError as error:
        assert "lead out" in str(error)
    assert (os.listdir(outside), contents(outside)) == (["x"], {"x": b"old"})


def test_a_side_folders_outputs_come_back_and_overwrite_nothing(tmp_path):
    main = (server := Server(tmp_path)).take(1, {"pkg/a.py": "1"})
    write(main, {"pkg/made": "main", "latest": "main"})
    assert server.take(2, {"pkg/a.py": "1"}) == main
    side = server.take(3, {"pkg/a.py": "2", "pkg/b.py": "2"})
    assert ((side / "pkg/made").read_text(), (side / "pkg/a.py").read_text()) == ("main", "2")
    write(main, {"out/5/x": "main", "runs/a/x": "main"})
    (side / "latest").unlink()
    write(side, dict.fromkeys(["out/5/x", "out/6/x", "runs/b/x", "pkg/new", "latest"], "side"))
    assert ["out.run3" in note for note in server.release(3)] == [True]
    assert not side.exists()
    assert {name: data.decode() for name, data in contents(main).items()} == {
        "pkg/a.py": "1",
        **dict.fromkeys(["pkg/made", "out/5/x", "runs/a/x"], "main"),
        **dict.fromkeys(["out.run3/5/x", "out.run3/6/x", "runs/b/x", "pkg/new", "latest"], "side"),
    }


def test_a_folder_for_outputs_with_a_placeholder_is_shared_whole(tmp_path):
    main = (server := Server(tmp_path)).take(1, {"a.py": "1", "out/.gitkeep": ""})
    write(main, {"out/1/x": ""})
    side = server.take(2, {"a.py": "2", "out/.gitkeep": ""})
    shutil.rmtree(side / "out/1")
    assert (server.release(2), os.listdir(main / "out")) == ([], [".gitkeep"])


def test_outputs_that_cannot_be_moved_back_stay_and_block_nothing(tmp_path, monkeypatch):
    (server := Server(tmp_path)).take(1, {"a.py": "1"})
    write(side := server.take(2, {"a.py": "2"}), {"out": "kept"})
    with monkeypatch.context() as patch:
        patch.setattr(folders._Project, "_move_back", lambda *_: os.rmdir("/"))
        assert [str(side) in note for note in server.release(2)] == [True]
    assert (server.take(3, {"a.py": "1"}), contents(side)) == (server.main, {"out": b"kept"})


def test_a_crash_while_sending_leaves_no_stale_code(tmp_path, monkeypatch):
    server, write_file = Server(tmp_path), folders._write
    server.take(1, {"a": "1", "b": "1", "c/x": "1"})
    server.release(1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folders, "_write", lambda *arguments: (write_file(*arguments), 1 / 0))
        server.take(2, {"a": "2", "b": "2", "c/x": "2"})
    server.take(3, {"a": "3", "b/x": "3", "c": "3"})
    assert contents(server.main) == {"a": b"3", "b/x": b"3", "c": b"3"}
