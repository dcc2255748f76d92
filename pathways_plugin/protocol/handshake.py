"""Agreeing on versions, and describing the devices to a new session."""

from typing import Any

from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Attributes, Platform
from pathways_plugin.protocol import extensions, messages

# The first of each is the highest that our oldest jaxlib speaks. The last is the highest tested.
PROTOCOL_VERSIONS = range(25, 29)
SERDES_VERSIONS = range(3, 8)


def agree_on_version(oldest: Any, newest: Any) -> Any:
    """The newest version that both sides speak. jaxlib aborts if it did not offer it."""
    protocol = min(newest.protocol_version, PROTOCOL_VERSIONS[-1])
    serdes = min(newest.ifrt_serdes_version_number, SERDES_VERSIONS[-1])
    if protocol >= max(oldest.protocol_version, PROTOCOL_VERSIONS[0]) and serdes >= max(
        oldest.ifrt_serdes_version_number, SERDES_VERSIONS[0]
    ):
        return messages.Version(protocol_version=protocol, ifrt_serdes_version_number=serdes)
    raise StatusError(
        Code.FAILED_PRECONDITION,
        f"The client speaks protocol {oldest.protocol_version}-{newest.protocol_version} and "
        f"serdes {oldest.ifrt_serdes_version_number}-{newest.ifrt_serdes_version_number}, but this "
        f"server ({versions.summary()}) speaks protocol {PROTOCOL_VERSIONS[0]}-"
        f"{PROTOCOL_VERSIONS[-1]} and serdes {SERDES_VERSIONS[0]}-{SERDES_VERSIONS[-1]}. "
        "Install the same versions of jax and pathways-plugin on both sides.",
    )


def check_protocol(client: int = extensions.PROTOCOL, server: int = extensions.PROTOCOL) -> None:
    """Raises unless the other side has our `extensions.PROTOCOL`. One that names none passes 0."""
    if client != server:
        ours = "server" if server == extensions.PROTOCOL else "client"
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"The client and the server have releases of pathways-plugin that cannot work together "
            f"(protocols {client or 1} and {server or 1}). Upgrade pathways-plugin on the "
            f"{'client' if client < server else 'server'}. The {ours} has {versions.summary()}.",
        )


def attribute_map(attributes: Attributes) -> Any:
    result = messages.AttributeMap()
    for name, value in attributes.items():
        entry = result.attributes[name]
        match value:
            case str():
                entry.string_value = value.encode()
            case bool():
                entry.bool_value = value
            case int():
                entry.int64_value = value
            case float():
                entry.float_value = value
            case _:
                entry.int64_list_value.SetInParent()
                entry.int64_list_value.elements.extend(value)
    return result


def init_response(platform: Platform, session_id: int, extra_attributes: Attributes) -> Any:
    ids = [device.id for device in platform.devices]
    response = messages.InitResponse(
        session_id=session_id,
        platform_name=platform.name,
        platform_version=platform.version,
        runtime_type="pathways",  # Orbax recognises a single controller by this.
        primary_device_ids=ids,
        addressable_device_ids=[device.id for device in platform.all_devices],
        client_attributes=attribute_map({**platform.attributes, **extra_attributes}),
    )
    for device in platform.all_devices:
        first_memory = len(response.memories)
        for kind_id, kind in enumerate(device.memory_kinds):
            text = f"{device.text}:{kind}"
            response.memories.add(
                id=first_memory + kind_id,
                memory_space_kind=kind,
                kind_id=kind_id,
                device_ids=[device.id],
                debug_string=text,
                to_string=text,
            )
        response.all_devices.add(
            id=device.id,
            local_device_id=device.id,
            local_hardware_id=device.id,
            platform_name=device.platform,
            device_kind=device.kind,
            debug_string=device.text,
            to_string=device.description,
            default_memory_id=first_memory,
            memory_ids=range(first_memory, len(response.memories)),
            attributes=attribute_map(device.attributes),
        )
    return response
