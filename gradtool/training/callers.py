"""Whose code a file is: the user's, a library's, or torch's and gradtool's."""

from __future__ import annotations

import os
import sysconfig
from enum import Enum
from functools import cache

import torch

import gradtool

_INTERNAL = tuple(os.path.join(os.path.dirname(package.__file__ or ""), "") for package in (torch, gradtool))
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
