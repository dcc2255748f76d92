"""Colocated Python: the user's functions, run in the processes that have the devices."""
