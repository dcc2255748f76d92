"""The head: many workers behind the interface of one machine (runtime/interface.py)."""
