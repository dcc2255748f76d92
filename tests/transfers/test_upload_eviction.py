"""What the upload cache keeps, with no server."""

import itertools
import os
import shutil
import types

import pytest

from pathways_plugin.common.credentials import Caller
from pathways_plugin.transfers import blocks
from pathways_plugin.transfers.upload_cache import UploadCaches

pytestmark = pytest.mark.any_jax

ANN, BLOCK_BYTES, ROOM = Caller("ann", False, "a" * 64), 2**12, 128  # In blocks.
_numbers = itertools.count()


@pytest.fixture
def caches(tmp_path):
    return UploadCaches(tmp_path, ROOM * BLOCK_BYTES, is_users_own=False)


def new(count):
    return [next(_numbers).to_bytes(8) * (BLOCK_BYTES // 8) for _ in range(count)]


def run(caches, uploads):
    """A session. Gives how many of its blocks were found."""
    cache, found = caches.open(ANN, caches.limit), 0
    cache.fit_to_disk()
    for block in uploads:
        if cache.read(blocks.digest(block)) == block:
            found += 1
        else:
            cache.keep(block)
    assert caches.size(ANN) <= caches.limit
    return found


def test_weights_outlast_ten_times_the_limit_in_batches_from_their_first_run_on(caches):
    weights = new(ROOM // 3)
    assert [run(caches, weights + new(10 * ROOM)) for _ in range(3)] == [0, *[len(weights)] * 2]


def test_they_outlast_other_programs_batches_too(caches):
    weights = new(ROOM // 3)
    run(caches, weights)
    run(caches, new(10 * ROOM))
    assert run(caches, weights) == len(weights)
    for _ in range(20):
        run(caches, new(ROOM))
    assert run(caches, weights) == len(weights)


def test_new_weights_get_into_a_cache_that_is_full_of_blocks_that_came_back(caches):
    for old in (new(ROOM // 2) for _ in range(3)):
        run(caches, old)
        run(caches, old)
    weights = new(ROOM // 2)
    assert [run(caches, weights), run(caches, weights)] == [0, len(weights)]


def test_weights_of_over_half_the_limit_take_one_more_run(caches):
    weights = new(ROOM * 7 // 8)
    assert [run(caches, weights) for _ in range(3)] == [0, ROOM // 2, len(weights)]


def test_it_takes_a_quarter_of_the_disks_room_and_gives_way_as_that_fills(caches, monkeypatch):
    def set_room(count):
        room = count * BLOCK_BYTES
        usage = lambda path: types.SimpleNamespace(free=room - caches.size(ANN))  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", usage)

    set_room(ROOM)
    for _ in range(3):
        run(caches, new(ROOM))
    held = caches.size(ANN)
    assert ROOM // 8 < held / BLOCK_BYTES <= ROOM // 4
    (cache := caches.open(ANN, caches.limit)).fit_to_disk()
    set_room(ROOM // 3)
    assert (cache.keep(*new(1)), cache.has_room) == (None, False)
    assert 0 < caches.size(ANN) <= held // 2


def test_a_folder_is_private_and_goes_a_month_after_its_tokens_last_session(caches, tmp_path):
    run(caches, new(2))
    (folder,) = tmp_path.glob("uploads/*")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.glob("*-upload"))} == {0}
    caches.remove_unused()
    assert folder.exists()
    os.utime(folder, (0, 0))
    caches.remove_unused()
    assert not folder.exists()
