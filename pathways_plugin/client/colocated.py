"""What a colocated function needs to know about the program that made it."""

import json
import os
import sys
from typing import Any

import jax

from pathways_plugin import versions
from pathways_plugin.client import servers
from pathways_plugin.wire import extensions


def switch_on() -> None:
    from pathways_plugin.compat.patches import colocated

    colocated.install(_settings)


def _settings(client: Any) -> str | None:
    if not servers.of(client):
        return None
    settings = {
        "python": versions.PYTHON,
        "x64": bool(jax.config.jax_enable_x64),
        "path": [os.path.abspath(entry) for entry in sys.path],
    }
    return extensions.PYTHON_SETTINGS_MARK + json.dumps(settings)
