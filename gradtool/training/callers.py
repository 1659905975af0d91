"""Tells whether a source file is the user's, a library's, or part of torch or gradtool."""

from __future__ import annotations

import os
import sysconfig
from enum import Enum
from functools import cache

import torch

from gradtool import errors

_INTERNAL = tuple(os.path.join(os.path.dirname(module.__file__ or ""), "") for module in (torch, errors))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


class Owner(Enum):
    INTERNAL = "internal"  # torch, gradtool, the standard library and generated code
    LIBRARY = "library"
    USER = "user"


@cache
def owner_of(file: str) -> Owner:
    if file.startswith((*_INTERNAL, "<frozen", "<eval_with_key")) or "torchinductor_" in file:
        return Owner.INTERNAL
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.INTERNAL if file.startswith(_STANDARD) else Owner.USER
