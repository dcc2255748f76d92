"""The head: one or more workers behind the interface of one machine (runtime/interface.py)."""
