"""Tells gradients from the weights and optimizer state that are saved in the same format, often beside them."""

from __future__ import annotations

import os
import re
from enum import Enum

from gradtool.errors import DumpError
from gradtool.formats.header import read_header
from gradtool.formats.provenance import RECORD_KEY
from gradtool.inventory import file_names
from gradtool.storage import stores


class Role(str, Enum):
    GRADIENTS = "gradients"
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"


_NUMBER = r"([-_.]?[0-9]+)?"
_OPTIMIZER_FILE = re.compile(rf"(opt|optim|optimi[sz]er|adamw?)([-_.]?states?)?([-_.]dict)?{_NUMBER}")
_WEIGHTS_FILE = re.compile(
    rf"((adapter|(diffusion_)?pytorch)_model|(pytorch_lora_|model_)?weights|consolidated){_NUMBER}(\.fp16)?"
)
# Libraries give this name to whatever they save, gradients too, so what lies around it has to decide.
_MODEL_FILE = re.compile(rf"model{_NUMBER}(\.fp16)?")
_BESIDE_WEIGHTS = re.compile(
    r"(adapter_|generation_)?config\.json|trainer_state\.json|training_args\.bin|(optimizer|scheduler)\..*"
)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt)[-_]?[0-9]+")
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
    """A `state_dict()` does not mark its buffers, so only the usual ones are known."""
    return _BUFFER.search(tensor_name) is not None


def role_of_file(path: str) -> Role:
    """By its name and its neighbours. What gradtool saved is gradients under any name."""
    name = file_names.title(path)
    if _OPTIMIZER_FILE.fullmatch(name):
        role = Role.OPTIMIZER
    elif _WEIGHTS_FILE.fullmatch(name) or (_MODEL_FILE.fullmatch(name) and _lies_among_weights(path)):
        role = Role.WEIGHTS
    else:
        return Role.GRADIENTS
    try:
        is_ours = (
            path.lower().endswith(file_names.SUFFIX)
            and stores.is_file(path)
            and RECORD_KEY in read_header(path, salvage=True)[0].metadata
        )
    except DumpError:
        is_ours = False  # reported when it is opened
    return Role.GRADIENTS if is_ours else role


def _lies_among_weights(path: str) -> bool:
    folder = os.path.dirname(stores.absolute(path))
    if _CHECKPOINT_FOLDER.fullmatch(os.path.basename(folder).lower()):
        return True
    try:
        names = [name.lower() for name in stores.names_in(folder)]
    except OSError:
        return False
    return any(_BESIDE_WEIGHTS.fullmatch(name) or name.startswith("grads.") for name in names)
