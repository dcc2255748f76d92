"""One client's session: its handles, and the handler of each request."""
