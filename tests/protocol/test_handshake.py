import pytest

from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import handshake, messages


def agree(oldest, newest):
    pairs = [
        messages.Version(protocol_version=protocol, ifrt_serdes_version_number=serdes)
        for protocol, serdes in (oldest, newest)
    ]
    version = handshake.agree_on_version(*pairs)
    return version.protocol_version, version.ifrt_serdes_version_number


def test_the_newest_shared_version_is_chosen():
    assert agree((16, 0), (25, 3)) == (25, 3)
    assert agree((16, 3), (99, 99)) == (28, 7)


@pytest.mark.parametrize("offer", [((16, 0), (20, 3)), ((90, 3), (99, 7)), ((16, 50), (28, 60))])
def test_a_refused_version_names_both_sides(offer):
    with pytest.raises(
        StatusError, match=rf"client speaks protocol {offer[0][0]}-.*jaxlib 0.*25-28"
    ):
        agree(*offer)
