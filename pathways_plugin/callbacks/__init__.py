"""Host callbacks: a program on the server calls a Python function in the user's process."""
