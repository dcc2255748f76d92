"""Tells whether a module's file was written before or after its import, which Python does not
record. A notebook often writes a module, or installs one, and then imports it."""

import ast
import contextlib
import inspect
import os
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import Any


def came_before_import(module: Any) -> bool:
    """True only if the module has the file's imports, functions and constants, and either the file
    has nothing else or its bytecode was cached since."""
    members = object.__getattribute__(module, "__dict__")
    spec = members["__spec__"]
    has_bytecode = False
    with contextlib.suppress(OSError, TypeError):
        if os.stat(spec.cached).st_mtime_ns < os.stat(spec.origin).st_mtime_ns:
            return False
        has_bytecode = True
    if "site-packages" in pathlib.Path(spec.origin).parts:  # Thousands may have been installed.
        return True
    try:
        tree = ast.parse(pathlib.Path(spec.origin).read_bytes())
        in_file = set(_nested(compile(tree, spec.origin, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    if not {code for code in _functions(members) if code.co_filename == spec.origin} <= in_file:
        return False
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(value)
            ):
                if repr(members.get(name)) != repr(value):
                    return False
            case ast.Expr(ast.Constant()):
                pass
            case ast.Import(names):
                for alias in names:
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    if members.get(alias.asname or bound, alias) is not sys.modules.get(bound):
                        return False
            case ast.ImportFrom(str(source), names, 0) if names[0].name != "*":
                for alias in names:
                    theirs = getattr(sys.modules.get(source), alias.name, None)
                    if members.get(alias.asname or alias.name, alias) is not theirs:
                        return False
            case ast.FunctionDef(name) if name not in members:
                return False
            case ast.FunctionDef(
                decorator_list=[], args=ast.arguments(defaults=[], kw_defaults=[])
            ):
                pass
            case _ if not has_bytecode:
                return False
    return True


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _functions(members: dict[str, Any]) -> Iterator[types.CodeType]:
    """A module's, and its classes' methods."""
    for member in list(members.values()):
        for value in vars(member).values() if issubclass(type(member), type) else [member]:
            if type(value) is types.FunctionType:
                yield value.__code__
