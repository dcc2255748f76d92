"""The users file, as people edit it by hand."""

import pytest

from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.users import Users, digest_of

pytestmark = pytest.mark.any_jax

ANN, BOB = digest_of(b"ann's"), digest_of(b"bob's")


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "users").touch(0o600)
    return file


def test_it_may_come_from_any_editor(file):
    file.write_bytes(f"\ufeff# Ours\r\n\r\n ann\tAdmin  {ANN.upper()} # Until May\r\n".encode())
    ann = Users("own", file).identify(b"ann's")
    assert (ann.name, ann.role) == ("ann", "admin")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("bob user a-pasted-token", "is not a name, `user` or `admin`, and 64"),
        (f"bob root {BOB}", "is not a name, `user` or `admin`, and 64"),
        (f"ann user {BOB}", "has the same name as line 1"),
        (f"bob user {ANN}", "has the same token as line 1"),
    ],
)
def test_a_bad_line_is_named_and_changes_nothing(file, line, problem):
    file.write_text(f"ann user {ANN}\n")
    users = Users("own", file)
    file.write_text(text := f"ann user {ANN}\n{line}\n")
    with pytest.raises(SetupError, match=f"Line 2 .* {problem}") as caught:
        users.reload()
    assert line.split()[-1] not in str(caught.value)
    with pytest.raises(StatusError, match="Nothing changed"):
        users.add("cy", is_admin=False)
    assert (users.identify(b"ann's").name, file.read_text()) == ("ann", text)


def test_one_that_anyone_can_write_is_refused(file):
    file.chmod(0o666)
    with pytest.raises(SetupError, match="chmod 600"):
        Users("own", file)


def test_deleting_a_line_revokes_that_user_alone(file):
    file.write_text(f"ann user {ANN}\nbob user {BOB}\n")
    users, revoked = Users("own", file), []
    for user in users.listed():
        users.watch(user, lambda user=user: revoked.append(user.name))
    file.write_text(f"bob user {BOB}\n")
    users.reload()
    assert revoked == ["ann"]
