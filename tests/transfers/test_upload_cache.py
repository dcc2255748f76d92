"""What a real client sends through a link, to a server that keeps uploads."""

import base64
import contextlib
import itertools

import cache_chaos
import numpy as np
import pytest
import raw
from forwarded_port import ForwardedPort
from processes import wait_until

from pathways_plugin.common.address import Endpoint, parse_target
from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import early_replies, extensions, handshake, messages
from pathways_plugin.rpc import client as rpc
from pathways_plugin.transfers import blocks
from pathways_plugin.transfers.blocks import Kind

pytestmark = pytest.mark.any_server

MIB = 2**20
WEIGHTS = """
    random = np.random.default_rng(0)
    weights = [random.integers(99, size=size // 4, dtype="i") for size in [2**21] * 4 + [4096, 0]]
"""
PUT = (
    WEIGHTS
    + "    assert all(map(np.array_equal, jax.device_get(jax.device_put(weights)), weights))\n"
)
# Newer JAX would turn them into arguments.
EMBED_CONSTANTS = """
    if "jax_embedded_constants_max_bytes" in jax.config.values:
        jax.config.update("jax_embedded_constants_max_bytes", 2**30)
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def keeping_server(shared_launch):
    return shared_launch.server("--cpu-devices", 2, "--upload-cache", "256MiB")


class User:
    def __init__(self, launch, server, name=None):
        self._launch, self._server, self.name = launch, server, name or f"user{next(_numbers)}"
        admin = Endpoint(parse_target(server.address, ""), server.token)
        user = messages.User(name=self.name).SerializeToString()
        reply = rpc.call(admin, extensions.ADD_TOKEN_METHOD, user, 30)
        self.token = messages.NewToken.FromString(reply).token
        self.endpoint = Endpoint(admin.address, self.token)

    def sends(self, code, **settings):
        """In MiB."""
        with contextlib.closing(ForwardedPort(self._server)) as port:
            settings |= {**port.client, "PATHWAYS_TOKEN": self.token}
            self._launch.program(code, "train", **settings).succeeds()
            wait_until(lambda: not self._server.status()["sessions"])
            return port.bytes_up / MIB

    def command(self, *words):
        settings = {"PATHWAYS_TOKEN": self.token}
        return self._launch.pathways(*words, self._server.target, **settings).succeeds().stdout


@pytest.fixture
def user(launch, keeping_server):
    return User(launch, keeping_server)


@pytest.mark.parametrize(
    "use",
    [
        "back = jax.device_get([sharded(w) for w in weights])",
        pytest.param(
            "back = jax.jit(lambda ws: [w + 0 for w in ws])(weights)", marks=pytest.mark.slow
        ),
        """add = jax.jit(lambda x: [w + x for w in weights])
    assert len(add.lower(0).as_text()) > 2**23
    back = add(0)""",
        pytest.param(
            """import orbax.checkpoint as ocp, tempfile
    with ocp.StandardCheckpointer() as saver:
        saver.save(path := tempfile.mkdtemp(dir=os.getcwd()) + "/step", weights := weights[:5])
        saver.wait_until_finished()
        place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        like = [jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=place) for w in weights]
        back = saver.restore(path, like)""",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["device_put", "arguments", "constants", "checkpoint"],
)
def test_an_edited_program_sends_only_the_weight_that_changed(user, use):
    check = f"    {use}\n    assert all(map(np.array_equal, back, weights))"
    assert user.sends(f"{EMBED_CONSTANTS}{WEIGHTS}{check}") > 8
    assert 2 < user.sends(f"\n\n{EMBED_CONSTANTS}{WEIGHTS}    weights[1] += 1\n{check}") < 3.2


def test_large_programs_keep_their_order_if_the_session_is_slow_to_take_them(peer):
    for factor in (2, 3):
        fields = raw.compile_fields(lambda x, factor=factor: x * factor, (2,))
        peer.session.requests_ahead.append(
            raw.request(factor, "compile", **fields).SerializeToString()
        )
    peer.number_from(10)
    for factor in (2, 3):
        peer.send_bytes(blocks.NEXT_REQUEST)
        program = peer.reply_to(factor).compile_response.loaded_executable_handle
        assert peer.get(peer.execute(program, peer.put([1, 2]))) == [factor, 2 * factor]


@pytest.mark.slow
def test_it_can_be_seen_turned_off_and_cleared(user):
    assert user.sends(PUT, PATHWAYS_UPLOAD_CACHE=0) > 8
    assert "Your uploads: 0 B kept, of at most 256.0 MiB." in user.command("status")
    assert [user.sends(PUT) > 8, user.sends(PUT) < 0.1] == [True, True]
    assert "Your uploads: 8.0 MiB kept" in user.command("status")
    assert user.sends(PUT, PATHWAYS_UPLOAD_CACHE=0) > 8
    assert "Deleted" in user.command("clear")
    assert user.sends(PUT) > 8


@pytest.mark.slow
def test_a_server_keeps_nothing_unless_its_admin_says_so(launch, tmp_path):
    user = User(launch, launch.server(XDG_CACHE_HOME=tmp_path))
    assert min(user.sends(PUT, PATHWAYS_UPLOAD_CACHE="1GiB") for _ in range(2)) > 8
    assert not (tmp_path / "pathways/uploads").exists()


@pytest.mark.slow
def test_a_clusters_huge_uploads_are_kept_too(launch):
    user = User(launch, launch.server("--local-workers", 2, "--upload-cache", "256MiB"))
    code = "x = np.arange(2**23, dtype='i'); assert np.array_equal(sharded(x), x)"
    assert [user.sends(code) > 32, user.sends(code) < 0.1] == [True, True]


@contextlib.contextmanager
def block_stream(user):
    """Of a session that is opened by hand, as a near end would."""
    newest = {"protocol_version": 99, "ifrt_serdes_version_number": 99}
    wanted = messages.GetVersionRequest(max_version=newest)
    metadata = messages.SessionMetadata(
        version=handshake.agree_on_version(wanted.min_version, wanted.max_version)
    )
    metadata.initialization_data.attributes["token"].string_value = user.token.encode()
    introduction = base64.b64encode(metadata.SerializeToString()).decode()
    headers = {messages.SESSION_HEADER: introduction, early_replies.HEADER: "1"}
    with contextlib.closing(rpc.Stream(user.endpoint, messages.SESSION, headers)) as session:
        while not (offer := early_replies.unpack(session.receive(30)).upload_cache).session_id:
            pass
        headers = {extensions.SESSION_HEADER: str(offer.session_id)}
        with contextlib.closing(rpc.Stream(user.endpoint, blocks.METHOD, headers)) as stream:
            yield stream


def ask_for(user, block):
    """Gives all that the server says as it is asked for a block by its digest."""
    with block_stream(user) as stream:
        size = blocks.SIZE.pack(len(block))
        stream.send(blocks.message(Kind.BEGIN, 1, size))
        stream.send(blocks.message(Kind.DIGEST, 1, size + blocks.digest(block)))
        return stream.receive(30), stream.receive(30)


def test_one_user_learns_nothing_of_anothers_uploads(launch, keeping_server, user):
    other = User(launch, keeping_server)
    block = np.random.default_rng(0).integers(99, size=MIB // 4, dtype="i").tobytes()
    before = ask_for(other, block)
    assert before == (blocks.message(Kind.HAS), blocks.message(Kind.MISSING))
    user.sends(PUT)
    wait_until(lambda: ask_for(user, block)[1] == blocks.message(Kind.FOUND))
    assert ask_for(other, block) == before
    assert "Your uploads: 0 B kept" in other.command("status")
    assert keeping_server.status()["upload_cache"]["bytes"] == 0

    admin = Endpoint(user.endpoint.address, keeping_server.token)
    named = messages.User(name=user.name).SerializeToString()
    rpc.call(admin, extensions.REVOKE_TOKEN_METHOD, named, 30)
    assert ask_for(User(launch, keeping_server, user.name), block) == before


@pytest.mark.parametrize(
    "bad",
    [
        b"",
        blocks.message(Kind.DATA, 1, bytes(9)),
        blocks.message(Kind.DATA, 2, bytes(8)),
        blocks.message(Kind.REFILL, 0, bytes(8)),
        blocks.message(Kind.BEGIN, 1, blocks.SIZE.pack(8)),
        blocks.message(Kind.BEGIN, blocks.REQUEST_HANDLE, blocks.SIZE.pack(2**40)),
        blocks.message(Kind.DIGEST, 1, blocks.SIZE.pack(0)),
    ],
)
def test_a_message_that_does_not_fit_ends_the_stream(user, bad):
    with block_stream(user) as stream, pytest.raises(StatusError, match="INVALID_ARGUMENT"):
        stream.send(blocks.message(Kind.BEGIN, 1, blocks.SIZE.pack(8)))
        stream.send(bad)
        for _ in range(3):
            stream.receive(30)


@pytest.mark.slow
def test_a_short_run_with_each_kind_of_fault():
    rounds = cache_chaos.run(faults=12, seed=0)
    assert rounds["mostly from the cache"] > rounds["mostly sent"] > 0
