"""A token for each user: who they are, what they may do, and what revoking does."""

import contextlib
import hashlib
import itertools
import json
import stat
import urllib.error
import urllib.request

import processes
import pytest
import raw
from forwarded_port import ForwardedPort
from processes import refused, wait_until

from pathways_plugin.common.address import Endpoint, parse_target
from pathways_plugin.common.errors import StatusError
from pathways_plugin.front import access
from pathways_plugin.profiling.worker_traces import WorkerTraces
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import client as rpc

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

TWICE = "x = jnp.arange(3); print(x.sum()); input(); print((x + 1).sum())"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    with contextlib.closing(processes.Launcher(folder)) as launcher:
        server = launcher.server("--users-file", "users", "--max-share", 4, "--metrics-port", 0)
        server.users_file = folder / "users"
        yield server


@pytest.fixture
def team(team_server):
    wait_until(lambda: not team_server.status()["sessions"])
    return team_server


def call(server, token, method, request=None, *headers):
    with server.channel() as channel:
        data = request.SerializeToString() if request else b""
        metadata = [("authorization", f"Bearer {token}"), *headers]
        return channel.unary_unary(method)(data, 30, metadata)


class User:
    def __init__(self, server, is_admin=False):
        self.server, self.name = server, f"user{next(_numbers)}"
        user = messages.User(name=self.name, is_admin=is_admin)
        reply = call(server, server.token, extensions.ADD_TOKEN_METHOD, user)
        self.token = messages.NewToken.FromString(reply).token
        self.client = {"target": server.target, "PATHWAYS_TOKEN": self.token}

    def call(self, *arguments):
        return call(self.server, self.token, *arguments)

    def revoke(self):
        user = messages.User(name=self.name)
        call(self.server, self.server.token, extensions.REVOKE_TOKEN_METHOD, user)

    def start(self, launch, code=TWICE, **settings):
        """Gives a program that is waiting, with the `number` of its session."""
        program = launch.program(code, **self.client | settings)
        program.read_line()
        sessions = self.server.status()["sessions"]
        program.number = max(s["number"] for s in sessions if s["user"] == self.name)
        return program

    def kill(self, program):
        self.call(extensions.KILL_METHOD, messages.KillRequest(session_number=program.number))

    def trace(self):
        endpoint = Endpoint(parse_target(self.server.target, ""), self.token)
        return WorkerTraces(rpc.Stream(endpoint, extensions.PROFILE_METHOD, {}), {})


def test_the_command_adds_lists_and_revokes(launch, team):
    def token(*arguments, **variables):
        return launch.pathways("token", *arguments, JAX_BACKEND_TARGET=team.target, **variables)

    ann = token("add", "ann").succeeds().stdout.strip()
    root = token("add", "r.oot@lab", "--admin").succeeds().stdout.strip()
    listed = [line.split() for line in token("list").succeeds().stdout.splitlines()]
    assert ["ann", "user"] in listed and ["r.oot@lab", "admin"] in listed
    kept = team.users_file.read_text()
    assert f"ann user {hashlib.sha256(ann.encode()).hexdigest()}\n" in kept
    assert ann not in kept + team.stderr
    assert stat.S_IMODE(team.users_file.stat().st_mode) == 0o600

    assert "has a token already" in token("add", "ann").fails().stderr
    assert "is not a name of" in token("add", "ann\nbob").fails().stderr
    assert "There is no user 'bob'" in token("revoke", "bob").fails().stderr
    assert "needs an admin's token" in token("add", "eve", PATHWAYS_TOKEN=ann).fails().stderr
    token("revoke", "ann", PATHWAYS_TOKEN=root).succeeds()
    assert "The token of 'ann' was revoked by 'r.oot@lab' from 127.0.0.1:" in team.stderr
    assert "\nann " not in team.users_file.read_text()


@pytest.mark.parametrize("name", ["", "a b", "x admin 00\nann", "ann\n", "ånn", "a" * 65, "#a"])
def test_the_server_checks_a_name_itself(team, name):
    with refused("INVALID_ARGUMENT", "is not a name of"):
        call(team, team.token, extensions.ADD_TOKEN_METHOD, messages.User(name=name))


def test_only_an_admin_manages_tokens_or_joins_as_a_worker(team):
    user = User(team)
    tokens = extensions.ADD_TOKEN_METHOD, extensions.REVOKE_TOKEN_METHOD, extensions.USERS_METHOD
    for method in (*tokens, *access.WORKER_METHODS):
        with refused("PERMISSION_DENIED", "needs an admin's token"):
            user.call(method, messages.User(name=user.name))
    assert f"Refused to let '{user.name}' from 127.0.0.1:" in team.stderr


def test_a_server_with_no_token_has_no_users(launch):
    server = launch.server(listen="unix:socket")
    with refused("FAILED_PRECONDITION", "Start it on a HOST:PORT"):
        call(server, "anything", extensions.ADD_TOKEN_METHOD, messages.User(name="ann"))


def test_a_session_has_its_tokens_name_and_only_its_owner_or_an_admin_kills_it(launch, team):
    ann, bob, admin = User(team), User(team), User(team, is_admin=True)
    pose = f"os.environ['LOGNAME'] = {bob.name!r}\n"
    show_id = f"print(getattr(jax.devices()[0].client, {extensions.SESSION_ATTRIBUTE!r}))"
    first, second = (ann.start(launch, f"{pose}{show_id}; {show_id}; {TWICE}") for _ in range(2))
    assert [session["user"] for session in team.status()["sessions"]] == [ann.name] * 2
    assert {s.labels["user"] for s in team.metrics() if "user" in s.labels} == {ann.name}
    assert f"of '{ann.name}', from 127.0.0.1:" in team.stderr

    with refused("PERMISSION_DENIED", f"Only its owner, '{ann.name}', or an admin may"):
        bob.kill(first)
    with refused("PERMISSION_DENIED", f"may not use session {first.number}"):
        bob.call(extensions.WATCH_METHOD, None, (extensions.SESSION_HEADER, first.read_line()))
    seen = messages.StatusReport.FromString(bob.call(extensions.STATUS_METHOD))
    assert len(json.loads(seen.json)["sessions"]) == 2

    for killer, program in ((ann, first), (admin, second)):
        killer.kill(program)
        wait_until(lambda program=program: "pathways kill" in program.stderr)
        assert f"ended with `pathways kill`, by '{killer.name}'." in program.stderr
        assert f"Session {program.number} is being killed by '{killer.name}' from" in team.stderr


@pytest.mark.parametrize("flags", [[], ["--single-process"]])
def test_a_trace_never_shows_another_users_work(launch, team, tmp_path, flags):
    server = launch.server("--users-file", "users", *flags) if flags else team
    ann, bob = User(server), User(server)
    code = """
        for folder in ("alone", "together"):
            jnp.ones(3).block_until_ready(); print(); input()
            with jax.profiler.trace(folder): jnp.ones(3).block_until_ready()
        print(); input()
    """
    program = ann.start(launch, code)
    program.resume()
    program.read_line()
    with pytest.raises(StatusError, match=f"may not profile session {program.number}"):
        bob.trace()
    under_way = ann.trace()
    bob.start(launch)
    if flags:
        with pytest.raises(StatusError, match="dropped, as a session began meanwhile"):
            under_way.stop()
    else:
        assert len(under_way.stop()) == 1
    program.resume()
    program.read_line()
    assert ("this profile will lack the workers' traces" in program.stderr) == bool(flags)
    counts = [len(list((tmp_path / name).rglob("*.xplane.pb"))) for name in ("alone", "together")]
    assert counts == [2, 1 if flags else 2]
    assert len(User(server, is_admin=True).trace().stop()) == (1 if flags else 2)


def test_a_share_over_the_limit_is_refused(launch, team):
    user, sentence = User(team), "share is 4.5, and this server's --max-share is 4. Lower"
    assert sentence in launch.program(TWICE, PATHWAYS_SHARE=4.5, **user.client).fails().stderr
    # As from a client that does not say its share in advance.
    metadata = messages.SessionMetadata.FromString(raw.session_metadata(user.token))
    metadata.initialization_data.attributes[extensions.SHARE_KEY].string_value = b"4.5"
    with refused("RESOURCE_EXHAUSTED", sentence):
        user.call(messages.SESSION, None, (messages.SESSION_HEADER, metadata.SerializeToString()))
    user.start(launch, PATHWAYS_SHARE=4)
    assert [session["share"] for session in team.status()["sessions"]] == [4]


def test_revoking_ends_that_users_sessions_wherever_they_are_and_no_others(launch, team):
    ann, bob = User(team), User(team)
    with (
        contextlib.closing(ForwardedPort(team)) as steady,
        contextlib.closing(ForwardedPort(team)) as broken,
    ):
        targets = team.target, steady.client["target"], broken.client["target"]
        programs = [ann.start(launch, target=target) for target in targets]
        bystander = bob.start(launch)
        broken.close()
        wait_until(lambda: any(s["detached_seconds"] for s in team.status()["sessions"]))
        ann.revoke()
        wait_until(lambda: [s["user"] for s in team.status()["sessions"]] == [bob.name])
        broken.open()
        sentence = f"The token of '{ann.name}' was revoked. Ask the server's admin for a new one."
        for program in (*programs, bystander):
            program.resume()
        for program in programs:
            errors = [line for line in program.fails().stderr.splitlines() if "Error: " in line]
            assert sentence in errors[-1]
    assert bystander.succeeds().stdout == "6\n"
    with refused("UNAUTHENTICATED", sentence):
        ann.call(extensions.HELLO_METHOD)


def test_a_users_token_reads_the_metrics_until_it_is_revoked(team):
    user = User(team)
    request = urllib.request.Request(
        team.metrics_url(), None, {"Authorization": f"Bearer {user.token}"}
    )
    with processes.fetch(request) as reply:
        assert b"pathways_sessions" in reply.read()
    user.revoke()
    with pytest.raises(urllib.error.HTTPError, match="401") as caught:
        processes.fetch(request)
    caught.value.close()
