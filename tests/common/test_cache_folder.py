import concurrent.futures
import os
import shutil

import pytest

from pathways_plugin.common.cache_folder import CacheFolder, open_folder
from pathways_plugin.common.errors import SetupError

pytestmark = pytest.mark.any_jax

LIMIT = 2**20


def test_writers_that_each_write_once_keep_to_the_limit_with_few_scans(tmp_path, monkeypatch):
    scans, trim = [], CacheFolder.trim
    monkeypatch.setattr(CacheFolder, "trim", lambda self: scans.append(trim(self)))
    (tmp_path / "notes.txt").write_bytes(bytes(2 * LIMIT))
    for number in range(400):
        (folder := CacheFolder(tmp_path, LIMIT)).write(str(number), bytes(2**13))
        assert folder.read("0")  # Being used keeps it.
        if number % 10 == 9:
            assert sum(file.stat().st_size for file in tmp_path.glob("*-program")) <= LIMIT
    assert (len(scans), folder.read("1"), bool(folder.read("399"))) == (50, None, True)
    assert (tmp_path / "notes.txt").exists()


def test_a_reader_never_sees_half_of_a_write(tmp_path):
    values = [bytes([number]) * 2**18 for number in range(4)]

    def use(value):
        folder = CacheFolder(tmp_path)
        return [folder.write("key", value) or folder.read("key") in values for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, values)) == [[True] * 20] * 4


def test_the_default_folder_is_private_and_may_be_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "pathways/programs").mkdir(0o755, parents=True)
    folder = open_folder(None)
    assert path.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(path.parent)
    assert folder.read("key") is None
    folder.write("key", b"data")
    assert (folder.read("key"), path.stat().st_mode & 0o777) == (b"data", 0o700)


def test_only_a_folder_that_was_chosen_has_to_work(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert open_folder(None) is None
    with pytest.raises(SetupError, match="Cannot keep compiled programs in"):
        open_folder(tmp_path / "file/cache")


def test_another_accounts_default_folder_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert open_folder(None)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert open_folder(None) is None
