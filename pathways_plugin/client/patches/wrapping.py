"""Replaces a function of JAX's or Orbax's, in a way that survives a change to its signature."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from pathways_plugin.common.logs import logger

Function = Callable[..., Any]


def wrap(owner: Any, name: str) -> Callable[[Function], None]:
    """Replaces `owner.name` with the decorated function, which gets the original first.

    A new JAX may change the original's signature. Arguments that it adds at the end or by keyword
    are passed on. After any other change that shows, the original is used as it is.
    """

    def decorate(wrapper: Function) -> None:
        original = getattr(owner, name)
        _check_order(original, signature := inspect.signature(functools.partial(wrapper, None)))

        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def patched(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except TypeError:
                if _fits(signature, args, kwargs):  # So the error came from inside.
                    raise
            return _call_with_other_signature(wrapper, signature, original, args, kwargs)

        setattr(owner, name, patched)

    return decorate


def _check_order(original: Function, signature: inspect.Signature) -> None:
    """Raises if a parameter has moved, as the wrapper would take one argument for another."""
    with contextlib.suppress(ValueError):  # A function in C++ may have no signature.
        theirs = _positional(inspect.signature(original))
        for place, name in enumerate(_positional(signature)):
            if name in theirs and theirs.index(name) != place:
                raise TypeError(f"the parameter {name} of {original.__name__} has moved")


def _positional(signature: inspect.Signature) -> list[str]:
    return [name for name, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]


def _fits(signature: inspect.Signature, args: Any, kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call_with_other_signature(
    wrapper: Function, signature: inspect.Signature, original: Function, args: Any, kwargs: Any
) -> Any:
    takes_any_number = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())
    count = len(args if takes_any_number else _positional(signature))
    known = {key: value for key, value in kwargs.items() if key in signature.parameters}
    if not _fits(signature, args[:count], known):
        result = original(*args, **kwargs)  # First, as it raises if the caller is at fault.
        _warn_of_signature(original.__name__)
        return result

    def with_the_rest(*first: Any, **named: Any) -> Any:
        added = {key: value for key, value in kwargs.items() if key not in known}
        return original(*first, *args[count:], **added, **named)

    return wrapper(with_the_rest, *args[:count], **known)


@functools.cache
def _warn_of_signature(name: str) -> None:
    logger.warning(
        "%s takes other arguments in jax %s, so its patch is left out. Use a tested version.",
        *(name, jax.__version__),
    )
