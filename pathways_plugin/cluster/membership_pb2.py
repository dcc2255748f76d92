"""The classes of membership.proto. Their types are in the generated membership_pb2.pyi."""

import pathlib

from pathways_plugin.protocol.messages import classes_in

globals().update(classes_in(pathlib.Path(__file__).with_name("membership.binpb")))
