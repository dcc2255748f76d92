"""`pathways kubernetes`"""

from pathways_plugin.deploy.kubernetes import run

__all__ = ["run"]
