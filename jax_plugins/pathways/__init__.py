"""JAX finds this module by itself, and calls `initialize` when it first needs a backend."""


def initialize() -> None:
    from pathways_plugin.client import registration

    registration.register()
