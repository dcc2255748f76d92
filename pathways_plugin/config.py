"""Every environment variable that we read, parsed and checked."""

import dataclasses
import math
import os
import re

from pathways_plugin.errors import SetupError

CONNECTION_TIMEOUT = "PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS"
PRELOAD = "PATHWAYS_PRELOAD"
TARGET = "JAX_BACKEND_TARGET"
INSECURE = "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"
UPLOAD_FOLDER = "IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_DIRECTORY"
PERSISTENCE = "ENABLE_PATHWAYS_PERSISTENCE"
PROFILER_HOOK = "PATHWAYS_PROFILER_HOOK"
CLOUD_LOGGING = "PATHWAYS_CLOUD_LOGGING"
PROFILING_TOKEN = "PATHWAYS_PROFILING_AUTH_TOKEN"
PROFILING_HOST = "PATHWAYS_PROFILING_SERVER_HOST"
PROFILING_BUCKETS = "PATHWAYS_PROFILING_ALLOWED_GCS_BUCKETS"

_DEFAULT_CONNECTION_TIMEOUT = 120.0  # jaxlib's own.

# These decide which devices an embedded server has, and how it compiles for them.
_DEVICE_VARIABLES = ("XLA_FLAGS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", PRELOAD)


def connection_timeout() -> float:
    text = os.environ.get(CONNECTION_TIMEOUT, "").strip()
    try:
        seconds = float(text or _DEFAULT_CONNECTION_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 10**6:
        raise SetupError(
            f"{CONNECTION_TIMEOUT} is {text!r}. Set it to a positive number of seconds, such as 30."
        )
    return seconds


def target(configured: str) -> str:
    """JAX lower-cases the variable as it copies it into its config, which spoils paths."""
    typed = os.environ.get(TARGET, "")
    return (typed if typed.lower() == configured else configured).strip()


def plaintext_allowed() -> bool:
    """jaxlib accepts only "true", but nobody who writes "1" means anything else."""
    return os.environ.get(INSECURE, "").strip().lower() in ("true", "1", "yes", "on")


def preloaded_modules() -> list[str]:
    return re.findall(r"[^\s,]+", os.environ.get(PRELOAD, ""))


def xla_flags() -> list[str]:
    """The names of the flags. XLA also takes the path of a file of flags, which is kept whole."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    return re.findall(r"(?:^|\s)(--?\w+)", text) or ([text] if text else [])


def device_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}


def upload_folder() -> str | None:
    return os.environ.get(UPLOAD_FOLDER) or None


@dataclasses.dataclass(frozen=True)
class Features:
    persistence: bool
    profiler_hook: bool
    cloud_logging: bool


def features() -> Features:
    return Features(_switch(PERSISTENCE), _switch(PROFILER_HOOK, "1"), _switch(CLOUD_LOGGING))


def _switch(name: str, default: str = "0") -> bool:
    """As strict as Orbax and pathwaysutils, which read one of these too."""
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
    host = os.environ.get(PROFILING_HOST, "").strip() or ("0.0.0.0" if token else "127.0.0.1")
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
