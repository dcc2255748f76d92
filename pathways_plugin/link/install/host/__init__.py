"""What runs on the ssh host, from memory, on whatever `python3` is there.

These modules use only each other and the standard library of Python 3.6. That is why some
annotations are in quotes.
"""
