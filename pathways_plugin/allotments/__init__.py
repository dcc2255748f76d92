"""Devices of a session's own, the queue for them, and taking them back from idle sessions."""
