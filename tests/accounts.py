"""Runs servers and programs under other Unix accounts, which are only numbers. It needs root."""

import os
import pathlib
import subprocess
import sys
import tempfile

import pytest

import pathways_plugin

SERVER, USER, COLLEAGUE, LAB = range(61001, 61005)


def command(account, umask=0o022):
    """What to put before a command. Each account has a group of its own, and is in the lab's."""
    return [
        *("setpriv", f"--reuid={account}", f"--regid={account}", f"--groups={LAB}"),
        *("sh", "-c", f'umask {umask:03o} && HOME=$PWD/home-{account} exec "$@"', "sh"),
        *("env", "--unset=XDG_STATE_HOME", "--unset=XDG_CACHE_HOME", "--unset=XDG_RUNTIME_DIR"),
    ]


def can(account, *words):
    return not subprocess.run([*command(account), *map(str, words)], cwd="/", timeout=30).returncode


def public_folder():
    """With a home for each account. Only root can enter pytest's own folders."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to run as other accounts")
    if not can(USER, sys.executable, "-c", f"open({pathways_plugin.__file__!r})"):
        pytest.skip("other accounts cannot run this Python")
    folder = pathlib.Path(tempfile.mkdtemp(prefix="pathways-accounts-", dir="/tmp"))
    folder.chmod(0o755)
    for account in (0, SERVER, USER):
        make(folder / f"home-{account}", 0o700, account, account)
    return folder


def make(folder, mode, owner=0, group=LAB):
    folder.mkdir()
    os.chown(folder, owner, group)
    folder.chmod(mode)
    return folder
