"""What runs on the ssh host, from memory, on whatever `python3` is there.

These modules use only each other and the standard library of Python 3.6. That is why some
annotations are in quotes. Every program's start waits for `main`, `console` and `ready`, so those
three import nothing slow, such as `re`, `pathlib`, `contextlib` or `typing`.
"""
