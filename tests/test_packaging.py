import ast
import importlib.metadata
import re
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import REPOSITORY

SOURCES = [
    p for name in ("pathways_plugin", "jax_plugins") for p in (REPOSITORY / name).rglob("*.py")
]


def test_all_that_we_import_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    optional = [project["optional-dependencies"][name] for name in ("cloud-logging", "ray")]
    declared = {
        canonicalize_name(Requirement(line).name)
        for lines in (project["dependencies"], *optional)
        for line in lines
    }
    imported = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            imported |= {name.partition(".")[0] for name in names}
    providers = importlib.metadata.packages_distributions()
    assert not [
        module
        for module in imported - sys.stdlib_module_names - {"pathways_plugin"}
        if declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    ]


def test_nothing_advises_installing_us_by_name():
    """The name is not ours on any index."""
    advice = re.compile(r"""install[ -]*(upgrade )?["']?pathways-plugin|pathways-plugin[\[>]""")
    pages = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").glob("*.md")]
    assert [path.name for path in (*SOURCES, *pages) if advice.search(path.read_text())] == []
