"""A JAX plugin and an open server that let one Python process drive devices elsewhere.

There is nothing to import: set `JAX_PLATFORMS=proxy`. Every module but two is private:
`persistence` and `ray`.
"""


def __getattr__(name: str) -> object:
    if name == "persistence":
        import importlib

        return importlib.import_module("pathways_plugin.persistence")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
