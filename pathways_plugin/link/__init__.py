"""Reaching a server on another machine, through TLS or ssh."""
