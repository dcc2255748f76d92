from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FromSupervisor(_message.Message):
    __slots__ = ("hello", "register", "heartbeat", "report", "goodbye", "leaving")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REGISTER_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    register: Register
    heartbeat: Heartbeat
    report: Report
    goodbye: Goodbye
    leaving: Leaving
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., register: _Optional[_Union[Register, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., leaving: _Optional[_Union[Leaving, _Mapping]] = ...) -> None: ...

class ToSupervisor(_message.Message):
    __slots__ = ("settings", "welcome", "heartbeat", "command", "spare", "stop")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SPARE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    settings: Settings
    welcome: Welcome
    heartbeat: Heartbeat
    command: Command
    spare: Spare
    stop: Stop
    def __init__(self, settings: _Optional[_Union[Settings, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., spare: _Optional[_Union[Spare, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("free_bytes",)
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    free_bytes: int
    def __init__(self, free_bytes: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: str
    def __init__(self, versions: _Optional[str] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("platform", "cpu_devices", "preload", "timeout_seconds", "local_workers", "token")
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    CPU_DEVICES_FIELD_NUMBER: _ClassVar[int]
    PRELOAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    platform: str
    cpu_devices: int
    preload: _containers.RepeatedScalarFieldContainer[str]
    timeout_seconds: float
    local_workers: int
    token: str
    def __init__(self, platform: _Optional[str] = ..., cpu_devices: _Optional[int] = ..., preload: _Optional[_Iterable[str]] = ..., timeout_seconds: _Optional[float] = ..., local_workers: _Optional[int] = ..., token: _Optional[str] = ...) -> None: ...

class Register(_message.Message):
    __slots__ = ("rank", "host", "pid", "address", "devices", "process_bytes", "free_bytes", "can_be_shared", "ordinals")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAN_BE_SHARED_FIELD_NUMBER: _ClassVar[int]
    ORDINALS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    pid: int
    address: str
    devices: bytes
    process_bytes: int
    free_bytes: int
    can_be_shared: bool
    ordinals: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., address: _Optional[str] = ..., devices: _Optional[bytes] = ..., process_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., can_be_shared: _Optional[bool] = ..., ordinals: _Optional[_Iterable[int]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("rank",)
    RANK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    def __init__(self, rank: _Optional[int] = ...) -> None: ...

class Spare(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stop(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Leaving(_message.Message):
    __slots__ = ("port", "secret")
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    port: int
    secret: str
    def __init__(self, port: _Optional[int] = ..., secret: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("allotment", "number", "reset", "form", "fetch")
    ALLOTMENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    allotment: int
    number: int
    reset: Reset
    form: Form
    fetch: Fetch
    def __init__(self, allotment: _Optional[int] = ..., number: _Optional[int] = ..., reset: _Optional[_Union[Reset, _Mapping]] = ..., form: _Optional[_Union[Form, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("allotment", "number", "standby", "crashed", "fetched")
    ALLOTMENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    CRASHED_FIELD_NUMBER: _ClassVar[int]
    FETCHED_FIELD_NUMBER: _ClassVar[int]
    allotment: int
    number: int
    standby: int
    crashed: str
    fetched: str
    def __init__(self, allotment: _Optional[int] = ..., number: _Optional[int] = ..., standby: _Optional[int] = ..., crashed: _Optional[str] = ..., fetched: _Optional[str] = ...) -> None: ...

class Reset(_message.Message):
    __slots__ = ("keeps_arrays", "is_last")
    KEEPS_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    keeps_arrays: bool
    is_last: bool
    def __init__(self, keeps_arrays: _Optional[bool] = ..., is_last: _Optional[bool] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("address", "offer")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    address: str
    offer: Leaving
    def __init__(self, address: _Optional[str] = ..., offer: _Optional[_Union[Leaving, _Mapping]] = ...) -> None: ...

class Form(_message.Message):
    __slots__ = ("process_key", "secret", "coordinator_port", "peers", "device_counts", "storage_roots", "private_paths", "rank", "local_devices", "is_shared", "xla_flags", "variables", "jax_settings")
    class Peer(_message.Message):
        __slots__ = ("rank", "address", "port")
        RANK_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        PORT_FIELD_NUMBER: _ClassVar[int]
        rank: int
        address: str
        port: int
        def __init__(self, rank: _Optional[int] = ..., address: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROCESS_KEY_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_PORT_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_ROOTS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_PATHS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_DEVICES_FIELD_NUMBER: _ClassVar[int]
    IS_SHARED_FIELD_NUMBER: _ClassVar[int]
    XLA_FLAGS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    JAX_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    process_key: str
    secret: str
    coordinator_port: int
    peers: _containers.RepeatedCompositeFieldContainer[Form.Peer]
    device_counts: _containers.RepeatedScalarFieldContainer[int]
    storage_roots: _containers.RepeatedScalarFieldContainer[str]
    private_paths: _containers.RepeatedScalarFieldContainer[str]
    rank: int
    local_devices: _containers.RepeatedScalarFieldContainer[int]
    is_shared: bool
    xla_flags: str
    variables: _containers.ScalarMap[str, str]
    jax_settings: str
    def __init__(self, process_key: _Optional[str] = ..., secret: _Optional[str] = ..., coordinator_port: _Optional[int] = ..., peers: _Optional[_Iterable[_Union[Form.Peer, _Mapping]]] = ..., device_counts: _Optional[_Iterable[int]] = ..., storage_roots: _Optional[_Iterable[str]] = ..., private_paths: _Optional[_Iterable[str]] = ..., rank: _Optional[int] = ..., local_devices: _Optional[_Iterable[int]] = ..., is_shared: _Optional[bool] = ..., xla_flags: _Optional[str] = ..., variables: _Optional[_Mapping[str, str]] = ..., jax_settings: _Optional[str] = ...) -> None: ...
