"""A JAX plugin and an open server that let one Python process drive devices elsewhere.

There is nothing to import: set `JAX_PLATFORMS=proxy`. Every module in this package is private.
"""
