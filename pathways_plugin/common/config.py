"""Every environment variable that we read, parsed and checked."""

import contextlib
import dataclasses
import math
import os
import pathlib
import re
from collections.abc import Sequence

from pathways_plugin.common import sizes
from pathways_plugin.common.errors import SetupError

CONNECTION_TIMEOUT = "PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS"
LINK_TIMEOUT = "PATHWAYS_LINK_TIMEOUT_SECS"
TOKEN = "PATHWAYS_TOKEN"
CA_FILE = "PATHWAYS_CA_FILE"
SSH_COMMAND = "PATHWAYS_SSH_COMMAND"
SSH_INSTALL = "PATHWAYS_SSH_INSTALL"
SHARE = "PATHWAYS_SHARE"
DEVICES = "PATHWAYS_DEVICES"
UPLOAD_CACHE = "PATHWAYS_UPLOAD_CACHE"
SSH_IDLE = "PATHWAYS_SSH_IDLE_SECS"
PRELOAD = "PATHWAYS_PRELOAD"
RUN = "PATHWAYS_RUN"
RUN_PATH = "PATHWAYS_RUN_PATH"  # Its editable packages, which come late on `sys.path`.
TARGET = "JAX_BACKEND_TARGET"
INSECURE = "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"
UPLOAD_FOLDER = "IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_DIRECTORY"
PERSISTENCE = "ENABLE_PATHWAYS_PERSISTENCE"
PROFILER_HOOK = "PATHWAYS_PROFILER_HOOK"
SPEED_PATCHES = "PATHWAYS_SPEED_PATCHES"
CLOUD_LOGGING = "PATHWAYS_CLOUD_LOGGING"
PROFILING_TOKEN = "PATHWAYS_PROFILING_AUTH_TOKEN"
PROFILING_HOST = "PATHWAYS_PROFILING_SERVER_HOST"
PROFILING_BUCKETS = "PATHWAYS_PROFILING_ALLOWED_GCS_BUCKETS"

_DEFAULT_CONNECTION_TIMEOUT = 120.0  # jaxlib's own.
# The defaults of the link timeout. The first lasts through a night.
TIMEOUT_TO_RESUME = 12 * 3600
# Enough to survive a 30 s outage: TCP's exponential back-off may take 60 s to notice that it ended.
TIMEOUT_WITHOUT_RESUMING = 90
LINK_TIMEOUTS = 3, 86400
SHARES = 0.01, 100
MAX_CPU_DEVICES = 2048  # XLA's limit for one process.

# These decide which devices an embedded server has, and how it compiles for them.
_DEVICE_VARIABLES = ("XLA_FLAGS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", PRELOAD, DEVICES)
# These act as accelerators are opened. The first kind means the same on any machine.
_MEMORY_SETTINGS = re.compile("XLA_(PYTHON_)?CLIENT_|TF_GPU_ALLOCATOR$|LIBTPU_INIT_ARGS$")
_VISIBLE_DEVICES = re.compile("(CUDA|HIP)_VISIBLE_DEVICES")
# A run gets JAX's, XLA's and our settings from the laptop, and not from the server.
_SETTINGS = re.compile(f"(JAX|XLA|PATHWAYS|IFRT_PROXY)_|{PERSISTENCE}$|{_MEMORY_SETTINGS.pattern}")
# These are about the laptop, or its way to the server, or may be secret.
_NOT_FOR_A_RUN = re.compile(
    f"{TARGET}|{CA_FILE}|{RUN}.*|PATHWAYS_SSH_.*|IFRT_PROXY_.*|JAX_COMPILATION_CACHE_DIR"
    "|.*(TOKEN|SECRET|PASSWORD|API_KEY).*"
)


def connection_timeout() -> float:
    return _number(CONNECTION_TIMEOUT, _DEFAULT_CONNECTION_TIMEOUT, 0.001, 10**6, "of seconds ")


def link_timeout() -> float | None:
    """None if it is unset, as the default depends on the kind of connection."""
    is_set = os.environ.get(LINK_TIMEOUT, "").strip()
    return _number(LINK_TIMEOUT, 0, *LINK_TIMEOUTS, "of seconds ") if is_set else None


def share() -> float:
    """0 if it is unset."""
    return _number(SHARE, 1, *SHARES, "") if os.environ.get(SHARE, "").strip() else 0


def devices() -> int:
    """How many devices of its own the program asks for. 0 if it does not ask."""
    text = os.environ.get(DEVICES, "").strip()
    if text and not (re.fullmatch("[0-9]{1,6}", text) and int(text)):
        raise SetupError(
            f"{DEVICES} is {text!r}. Set it to a number of devices, such as 1, or unset it."
        )
    return int(text or 0)


def upload_cache() -> int | None:
    """In bytes. None if it is unset, and 0 for off."""
    if not (text := os.environ.get(UPLOAD_CACHE, "").strip()):
        return None
    if (size := sizes.parse(text)) is None or 0 < size < 2**20:
        raise SetupError(
            f"{UPLOAD_CACHE} is {text!r}. Set it to a size of 1MiB or more, such as 64GiB, or to 0 "
            "for no cache."
        )
    return size


def ssh_idle_seconds() -> float:
    return _number(SSH_IDLE, 600, 0, 86400, "of seconds ")


def _number(name: str, default: float, lowest: float, highest: float, unit: str) -> float:
    text = os.environ.get(name, "").strip()
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not lowest <= number <= highest:
        raise SetupError(
            f"{name} is {text!r}. Set it to a number {unit}from {lowest} to {highest}."
        )
    return number


def rank() -> int | None:
    """This worker's rank, if Slurm, a Kubernetes Job or Open MPI has given it one."""
    for name in ("SLURM_PROCID", "JOB_COMPLETION_INDEX", "OMPI_COMM_WORLD_RANK"):
        if text := os.environ.get(name, "").strip():
            if not re.fullmatch("[0-9]{1,9}", text):
                raise SetupError(f"{name} is {text!r}, which is no rank. Give --rank.")
            return int(text)
    return None


def slurm_nodes() -> str:
    """The nodes of the Slurm job that this process is in, such as "gpu[1-4]"."""
    return os.environ.get("SLURM_JOB_NODELIST", "").strip()


def token() -> str:
    return os.environ.get(TOKEN, "").strip()


def ca_file() -> str:
    return os.path.expanduser(os.environ.get(CA_FILE, "").strip())


def ssh_command() -> str:
    return os.environ.get(SSH_COMMAND, "").strip() or "pathways"


def names_ssh_command() -> bool:
    return bool(os.environ.get(SSH_COMMAND, "").strip())


def ssh_install() -> bool:
    return _switch(SSH_INSTALL, "1")


def state_folder() -> pathlib.Path:
    return _xdg_folder("XDG_STATE_HOME", "~/.local/state")


def cache_folder() -> pathlib.Path:
    """Where a server keeps compiled programs and uploads, and an ssh host has its installations."""
    return _xdg_folder("XDG_CACHE_HOME", "~/.cache")


def data_folder() -> pathlib.Path:
    """Where a server keeps its users' folders."""
    return _xdg_folder("XDG_DATA_HOME", "~/.local/share")


def _xdg_folder(variable: str, default: str) -> pathlib.Path:
    base = os.environ.get(variable, "")
    return pathlib.Path(base if os.path.isabs(base) else os.path.expanduser(default), "pathways")


def target(configured: str) -> str:
    """The target as it was typed. JAX's config has it in lower case, which spoils paths."""
    typed = os.environ.get(TARGET, "")
    return (typed if typed.lower() == configured else configured).strip()


def for_client_of(server: str) -> dict[str, str]:
    """The variables that point a program at a server. It keeps a list such as "proxy,cpu"."""
    return {"JAX_PLATFORMS": _platforms_of_a_client(), TARGET: server}


def _platforms_of_a_client() -> str:
    given = os.environ.get("JAX_PLATFORMS", "")
    return given if given.startswith("proxy,") else "proxy"


def python_path() -> list[str]:
    return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def is_in_a_run() -> bool:
    return RUN in os.environ


def for_a_run(named: Sequence[str]) -> dict[str, str]:
    """The variables that go with `pathways run`. Each of `named` is NAME or NAME=VALUE."""
    settings = (name for name in os.environ if _SETTINGS.match(name))
    variables = {name: os.environ[name] for name in settings if not _NOT_FOR_A_RUN.fullmatch(name)}
    variables["JAX_PLATFORMS"] = _platforms_of_a_client()
    for name, is_given, value in (text.partition("=") for text in named):
        if name in (TOKEN, PROFILING_TOKEN, TARGET):
            raise SetupError(f"{name} is never sent. A run reaches its server without it.")
        if not name or not (is_given or name in os.environ):
            raise SetupError(f"--env names {name!r}, which is not set. Write it as NAME=VALUE.")
        variables[name] = value if is_given else os.environ[name]
    return variables


def without_settings() -> dict[str, str]:
    """This server's variables, for a run."""
    return {name: value for name, value in os.environ.items() if not _SETTINGS.match(name)}


def plaintext_allowed() -> bool:
    """We also take "1" and the like for this variable, though jaxlib takes only "true"."""
    return os.environ.get(INSECURE, "").strip().lower() in ("true", "1", "yes", "on")


def preloaded_modules() -> list[str]:
    return re.findall(r"[^\s,]+", os.environ.get(PRELOAD, ""))


def xla_flags() -> list[str]:
    """The names of the flags. XLA also takes the path of a file of flags, which is kept whole."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    return re.findall(r"(?:^|\s)(--?\w+)", text) or ([text] if text else [])


def xla_flags_text() -> str:
    """The flags themselves, read from their file if XLA_FLAGS names one."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    try:
        return text if text.startswith("--") or not text else pathlib.Path(text).read_text().strip()
    except (OSError, ValueError) as error:
        raise SetupError(
            f"XLA_FLAGS is {text!r}, which is neither --flags nor a file of them: {error}"
        ) from None


def device_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}


def hides_every_gpu() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def memory_settings() -> dict[str, str]:
    return {n: text for n, text in os.environ.items() if text and _MEMORY_SETTINGS.match(n)}


def visible_devices_variables() -> list[str]:
    return [name for name, text in os.environ.items() if text and _VISIBLE_DEVICES.match(name)]


def forced_cpu_devices() -> int:
    """The count in XLA_FLAGS, or 0."""
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d{1,6})", xla_flags_text())
    return int(counts[-1]) if counts else 0


def platforms() -> list[str]:
    """JAX_PLATFORMS as it is now, and as it was when this process started."""
    import psutil

    environments = [os.environ.copy()]
    with contextlib.suppress(psutil.Error):  # A sandbox may hide /proc.
        environments.append(psutil.Process().environ())
    return [environment.get("JAX_PLATFORMS", "") for environment in environments]


def upload_folder() -> str | None:
    return os.environ.get(UPLOAD_FOLDER) or None


@dataclasses.dataclass(frozen=True)
class Features:
    persistence: bool
    profiler_hook: bool
    cloud_logging: bool
    speed_patches: bool


def features() -> Features:
    return Features(
        _switch(PERSISTENCE),
        _switch(PROFILER_HOOK, "1"),
        _switch(CLOUD_LOGGING),
        _switch(SPEED_PATCHES, "1"),
    )


def _switch(name: str, default: str = "0") -> bool:
    """Takes only "0" and "1", as Orbax and pathwaysutils do for ENABLE_PATHWAYS_PERSISTENCE."""
    text = os.environ.get(name, default)
    if text not in ("0", "1"):
        raise SetupError(f"{name} is {text!r}. Set it to 1 or 0, or unset it.")
    return text == "1"


@dataclasses.dataclass(frozen=True)
class ProfilingEndpoint:
    host: str
    token: str = dataclasses.field(repr=False)
    buckets: list[str]


def profiling_endpoint() -> ProfilingEndpoint:
    token = os.environ.get(PROFILING_TOKEN, "")
    host = os.environ.get(PROFILING_HOST, "").strip() or "127.0.0.1"  # The port has no TLS.
    buckets = re.findall(r"[^\s,]+", os.environ.get(PROFILING_BUCKETS, ""))
    return ProfilingEndpoint(host, token, buckets)


def s3_options() -> dict[str, str]:
    """For TensorStore, from the variables that AWS's own tools read."""
    names = {
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        "aws_region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    found = {key: os.environ.get(a) or os.environ.get(b) for key, (a, b) in names.items()}
    return {key: value.rstrip("/") for key, value in found.items() if value}


def gcs_driver() -> str:
    return os.environ.get("TENSORSTORE_GCS_BACKEND") or "gcs"  # Orbax's variable.
