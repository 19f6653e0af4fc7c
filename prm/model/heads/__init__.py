"""The heads. A new one is a subclass of `Head` in a file of its own, and a line in this table."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # settings name a head, and must load without torch
    from prm.model.heads.linear import Head

# Each is the class of this name, in the module that has its key's name.
HEADS = {
    "linear": "Head",
    "likelihood": "LikelihoodHead",
    "implicit": "ImplicitHead",
    "mlp": "MLPHead",
    "probe": "ProbeHead",
}


def head_class(kind: str) -> "type[Head]":
    head: type[Head] = getattr(import_module(f"{__name__}.{kind}"), HEADS[kind])
    return head
