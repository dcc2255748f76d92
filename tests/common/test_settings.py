import pytest

from pathways_plugin.common import address, config, sizes
from pathways_plugin.common.errors import SetupError


@pytest.mark.parametrize(
    ("typed", "url", "is_local"),
    [
        ("grpc://localhost:29000", "grpc://localhost:29000", True),
        ("  GRPC://LocalHost:29000/ \r\n", "grpc://localhost:29000", True),
        ("127.0.0.2:1", "grpc://127.0.0.2:1", True),
        ("[::1]:80", "grpc://[::1]:80", True),
        ("grpc://[2001:DB8::1]:80/", "grpc://[2001:db8::1]:80", False),
        ("GPU-box.example:80", "grpc://gpu-box.example:80", False),
        ("grpc://dns:///box:80", "grpc://box:80", False),
        ("localhost.example:80", "grpc://localhost.example:80", False),
        ("0.0.0.0:80", "grpc://0.0.0.0:80", False),
        ("grpc://unix:/Tmp/My Socket", "grpc://unix:/Tmp/My%20Socket", True),
        ("grpc://unix:/Tmp/My%20Socket", "grpc://unix:/Tmp/My%20Socket", True),
        ("UNIX:///tmp/s", "grpc://unix:/tmp/s", True),
        ("grpc://unix:///tmp/s", "grpc://unix:/tmp/s", True),
    ],
)
def test_targets_as_people_type_them(typed, url, is_local):
    parsed = address.parse_target(typed, "the target")
    assert (address.url(parsed), parsed.is_local) == (url, is_local)


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("gpubox", "not a host and a port"),
        ("box:80/path", "not a host and a port"),
        ("a b:80", "not a host and a port"),
        ("box:0", "no port 0"),
        ("box:70000", "no port 70000"),
        ("::1:80", "needs brackets"),
        ("http://box:80", "scheme 'http'"),
        ("grpcs://box", "not a host and a port"),
        ("grpcs://unix:/path", "not a host and a port"),
        ("ssh://-oProxyCommand=reboot", "not a plain user, host and port"),
        ("ssh://box;reboot", "not a plain user, host and port"),
        ("ssh://`reboot`", "not a plain user, host and port"),
        ("ssh://box:0", "no port 0"),
        ("ssh://", "not a plain user, host and port"),
        ("unix:", "names no socket"),
        ("unix:/" + "x" * 200, "only 103 bytes"),
    ],
)
def test_a_bad_target_is_quoted_with_the_right_forms(typed, problem):
    with pytest.raises(SetupError, match=f"^SETTING is '{typed}', .*{problem}.* Write it as host"):
        address.parse_target(typed, "SETTING")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" GRPCS://Box:443/ ", "grpcs://box:443"),
        ("ssh://GpuBox/", "ssh://GpuBox"),  # ssh's aliases are case-sensitive.
        ("SSH://Ann.B@corp.example@box:2222", "ssh://Ann.B@corp.example@box:2222"),
        ("ssh://CORP\\Zoë Lee$@box", "ssh://CORP\\Zoë Lee$@box"),
        ("ssh://ann%3agpu%root#1@box", "ssh://ann%3Agpu%25root#1@box"),
        ("ssh://[::1]:22", "ssh://[::1]:22"),
    ],
)
def test_targets_behind_a_tunnel(typed, meant):
    assert str(address.parse_target(typed, "the target")) == meant


@pytest.mark.parametrize(
    "typed", ["ssh://me:hunter2@box", "ssh://-hunter2@box", "grpcs://hunter2@box:1"]
)
def test_what_may_be_a_password_is_not_repeated(typed):
    with pytest.raises(SetupError, match=r"is '\w+://\.\.\.@box"):
        address.parse_target(typed, "the target")


def test_sizes():
    typed = ["8G", "8 gib", "8GB", "1.5k", "4096", "4096B", "", "-1G", "1e9", "8Q", "1,5G"]
    meant = [2**33, 2**33, 8 * 10**9, 1536, 4096, 4096, *[None] * 5]
    assert list(map(sizes.parse, typed)) == meant


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf", "1,5"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv(config.CONNECTION_TIMEOUT, text)
    with pytest.raises(SetupError, match=f"{config.CONNECTION_TIMEOUT} is '{text}'"):
        config.connection_timeout()


def test_the_target_keeps_its_case_unless_the_config_has_changed(monkeypatch):
    monkeypatch.setenv(config.TARGET, "unix:/Mixed")
    assert config.target("unix:/mixed") == "unix:/Mixed"
    assert config.target("unix:/Other") == "unix:/Other"


@pytest.mark.parametrize("user", ["$(reboot)", "a%3Breboot", "a -oProxyCommand=reboot", "a%0Ab"])
def test_an_account_name_that_a_proxy_command_would_run_is_refused(user):
    with pytest.raises(SetupError, match="not a plain user, host and port"):
        address.parse_target(f"ssh://{user}@box", "SETTING")
