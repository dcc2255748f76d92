"""The classes of xprof.proto, in a private pool so that they cannot clash with XProf's own."""

import pathlib

from pathways_plugin.protocol.messages import classes_in

SERVICE = "/tensorflow.ProfilerService/"

_classes = classes_in(pathlib.Path(__file__).with_suffix(".binpb"))

ProfileRequest = _classes["ProfileRequest"]
ProfileResponse = _classes["ProfileResponse"]
TerminateRequest = _classes["TerminateRequest"]
XSpace = _classes["XSpace"]
