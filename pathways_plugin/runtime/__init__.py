"""Devices, arrays and programs. It knows nothing of sockets or of the protocol's messages."""
