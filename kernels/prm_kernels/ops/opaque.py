"""Functions that `torch.compile` calls as they are, without tracing into them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def opaque(name: str, shapes: Callable[..., Any]) -> Callable[[F], F]:
    """Register a custom operator, whose outputs `shapes` describes.

    Only compiled code goes through it: eagerly, the dispatcher would cost more than a small kernel does.
    `shapes` must not call `len`, which would fix that size in the compiled code.
    """

    def decorate(function: F) -> F:
        operator = torch.library.custom_op(f"prm::{name}", function, mutates_args=())
        operator.register_fake(shapes)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(F, call)

    return decorate
