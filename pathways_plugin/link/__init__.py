"""The link to a server on another machine: TLS, ssh, and resuming after a break.

All of a session's connections travel on one stream of bytes, from a child process of the program
(near_end.py) to the server (far_end.py). The two keep what the other has not acknowledged, and send
it again on a new connection. So neither jaxlib's client nor the session sees a break.
"""
