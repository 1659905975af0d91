"""Tells whether a file or tensor holds gradients, weights or optimizer state."""

from __future__ import annotations

import re
from enum import Enum

from gradtool.errors import DumpError
from gradtool.formats.header import read_header
from gradtool.formats.provenance import RECORD_KEY
from gradtool.inventory import file_names
from gradtool.inventory.roles import FileRole, file_role
from gradtool.storage import stores


class Role(str, Enum):
    GRADIENTS = "gradients"
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"


_OPTIMIZER_TENSOR = re.compile(
    r"(^|[./])(max_)?(exp_avg(_sq)?(_row|_col)?|momentum_buffer|square_avg)([./]|$)|^(optim|optimizer)[./]"
)
_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|num_batches_tracked|inv_freq|freqs_cis|(cos|sin)_cached|position_ids|m(in|ax)_val"
    r"|(attn|attention)[._](masked_)?bias|causal\w*|\w*mask)$"
)


def is_optimizer_state(tensor_name: str) -> bool:
    return _OPTIMIZER_TENSOR.search(tensor_name) is not None


def is_buffer(tensor_name: str) -> bool:
    """Whether the name is that of a common buffer. A `state_dict()` does not mark its buffers."""
    return _BUFFER.search(tensor_name) is not None


def role_of_file(path: str, named: FileRole | None = None) -> Role:
    """The role that the file's name and neighbours suggest, except that gradtool's own files are gradients.

    `named` is the result of `file_role(path)`, if the caller already has it.
    """
    named = named or file_role(path)[0]
    if named not in (FileRole.WEIGHTS, FileRole.OPTIMIZER):
        return Role.GRADIENTS
    try:
        is_gradtool_dump = (
            path.lower().endswith(file_names.SUFFIX)
            and stores.is_file(path)
            and RECORD_KEY in read_header(path, salvage=True)[0].metadata
        )
    except DumpError:
        is_gradtool_dump = False  # reported when it is opened
    return Role.GRADIENTS if is_gradtool_dump else Role[named.name]
