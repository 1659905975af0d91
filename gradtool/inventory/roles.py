"""The rules that tell from a name what a file or folder probably holds. No file is opened here."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from gradtool.inventory import file_names
from gradtool.storage import stores


class FileRole(Enum):
    GRADIENTS = auto()
    WEIGHTS = auto()
    OPTIMIZER = auto()
    LIKELY_WEIGHTS = auto()  # named like a checkpoint, as a dump may be too
    TENSORS = auto()  # only the contents can tell which
    TRAINING_STATE = auto()  # a checkpoint's scheduler, scaler or random state
    CONFIG = auto()
    JOURNAL = auto()
    TRAINER_STATE = auto()
    EVENTS = auto()
    MLFLOW = auto()
    TABLE = auto()  # CSV or JSON that is named as a log
    UNNAMED_TABLE = auto()  # a log or a data set
    PRINTED = auto()
    OTHER = auto()


class FolderRole(Enum):
    SKIPPED = auto()  # the walk does not enter it
    SECOND_RUN = auto()  # a concurrent run's output, which the walk does not enter either
    CHECKPOINT = auto()  # its files are one checkpoint
    STEP = auto()  # its files are one checkpoint or one dump
    FOR_CHECKPOINTS = auto()
    COPIES = auto()  # it may hold logs, but its tensor files are copies
    NO_LOGS = auto()
    OTHER = auto()


class Rule:
    """A file's role by its name.

    `name` must match the whole name, `inside` the end of the folder's path, and `beside` another name in the
    folder.
    """

    def __init__(self, role: FileRole, name: str, reason: str, *, inside: str = "", beside: str = "") -> None:
        self.role, self.reason = role, reason
        self.name = re.compile(name, re.DOTALL)
        self.inside = re.compile(f"(^|/)({inside})$") if inside else None
        self.beside = re.compile(beside, re.IGNORECASE) if beside else None


def _any_of(*suffixes: str) -> str:
    return f"({'|'.join(map(re.escape, suffixes))})"


_PICKLED = _any_of(*file_names.PICKLED_SUFFIXES)
_TENSORS = _any_of(*file_names.PICKLED_SUFFIXES, file_names.SUFFIX, file_names.INDEX_SUFFIX)
_NUMBER = r"([-_.]?[0-9]+)?"
_MODEL = rf"model{_NUMBER}(\.fp16)?{_TENSORS}"
_TABLE = r"\.(csv|tsv|jsonl|ndjson|json)(\.gz)?"
_LOG_WORD = r"(log|metric|histor|loss|train[-_i]|scalar|stats|out|progress|norm|step|wandb|-tag-)"
_CHECKPOINT = r"(tmp-)?(checkpoint|ckpt|global_step)([-_]?(step|iter))?[-_=]?[0-9]+"

_R = FileRole
# The first rule that matches decides. Names are matched as `file_names.plain_name` gives them.
_FILES = (
    Rule(_R.OTHER, r".*\.(png|jpe?g|wav|flac|mp[34]|npy|py)", "a picture, a sample or code"),
    Rule(_R.JOURNAL, file_names.JOURNAL, "gradtool's journal"),
    Rule(_R.OTHER, r"\.(?!metadata$).*", "hidden"),
    # Tensors
    Rule(
        _R.TRAINING_STATE,
        rf"(scheduler|scaler|sampler|rng_state|random_states)([-_.].*)?{_PICKLED}",
        "saved beside a checkpoint by the Trainer or accelerate",
    ),
    Rule(_R.CONFIG, rf"training_args([-_.].*)?{_PICKLED}", "the Trainer's arguments"),
    Rule(
        _R.OPTIMIZER,
        rf"(opt|optim|optimi[sz]er|adamw?)([-_.]?states?)?([-_.]dict)?{_NUMBER}{_TENSORS}",
        "named as an optimizer's state",
    ),
    Rule(
        _R.WEIGHTS,
        rf"((adapter|(diffusion_)?pytorch)_model|(pytorch_lora_|model_)?weights|consolidated)"
        rf"{_NUMBER}(\.fp16)?{_TENSORS}",
        "a library's name for weights",
    ),
    # Libraries call whatever they save `model`, even gradients, so the folder and its other files decide.
    Rule(_R.WEIGHTS, _MODEL, "a model in a checkpoint's folder", inside=_CHECKPOINT),
    Rule(
        _R.WEIGHTS,
        _MODEL,
        "a model beside its config, optimizer or gradients",
        beside=r"(adapter_|generation_)?config\.json|trainer_state\.json|training_args\.bin"
        r"|(optimizer|scheduler|grads)\..*",
    ),
    Rule(
        _R.GRADIENTS,
        rf"(.*[^a-z])?grad(ient)?s?(?![a-z]|[-_]?(acc|clip|norm)).*{_TENSORS}",
        "named as gradients",
    ),
    # A run's own folder may be called anything, such as `grad_accum_4`, so only the plainest names count.
    Rule(_R.GRADIENTS, f".*{_TENSORS}", "in a folder of gradients", inside=r"grad(ient)?s?([-_]?dumps?)?"),
    Rule(_R.OPTIMIZER, f".*optim.*{_PICKLED}", "named as an optimizer's state"),
    Rule(_R.OPTIMIZER, f".*{_PICKLED}", "in an optimizer's folder", inside=r"optim(izer)?s?(_[0-9]+)?"),
    Rule(
        _R.LIKELY_WEIGHTS,
        rf".*(model|weights|state_?dict).*{_PICKLED}|.*\.(ckpt|metadata|bin\.index\.json)"
        rf"|((checkpoint|ckpt|weights|epoch|best|last)s?([-_=.0-9].*)?|model[-_](step|epoch|iter).*){_TENSORS}",
        "named like a checkpoint",
    ),
    Rule(
        _R.LIKELY_WEIGHTS,
        f".*{_TENSORS}",
        "in a folder that is named for checkpoints",
        inside=r"(checkpoint|ckpt|weight|epoch|global_step|best|last)s?([-_=]?(epoch|step)?[-_=]?[0-9]+)?",
    ),
    Rule(_R.TENSORS, f".*{_TENSORS}", "a tensor file's suffix"),
    # Logs
    Rule(_R.TRAINER_STATE, r"trainer_state\.json", "the Trainer's state, with its log"),
    Rule(_R.EVENTS, r".*tfevents.*", "TensorBoard's events"),
    Rule(_R.CONFIG, r"readme.*|.*(config|args)\.json", "settings, or a description"),
    Rule(
        _R.OTHER,
        r"gradtool-.*|(vocab|merges|requirements|license|debug).*|.*(results?|summary|\.index)\.json"
        r"|.*(tokenizer|tokens[._]|metadata|prediction|generation).*\.json.*",
        "a known file that is no log",
    ),
    Rule(
        _R.OTHER,
        r"(?!.*train)(.*[^a-z])?(e?val|valid(ate|ation)?|evaluat(e|ion)|test(ing)?|dev)([^a-z].*)?\.[a-z]+",
        "an evaluation's output",
    ),
    Rule(_R.TABLE, f".*{_LOG_WORD}.*{_TABLE}", "a table that is named as a log"),
    Rule(_R.UNNAMED_TABLE, r".*\.(csv|tsv|jsonl|ndjson)(\.gz)?", "a table"),
    Rule(_R.PRINTED, r".*\.(out|log|err|txt)(\.gz)?|std(out|err)|log|.*\.[oe][0-9]+", "a job's output"),
    Rule(_R.OTHER, r".*\.json(\.gz)?", "JSON that is not named as a log"),
    Rule(_R.OTHER, ".*", "a metric of an MLflow model, not of a run", inside=r"models/[^/]+/metrics(/.*)?"),
    Rule(_R.MLFLOW, ".*", "in MLflow's folder of metrics", inside=r"metrics(/[^/]+){0,3}"),
)
_UNKNOWN = Rule(_R.OTHER, ".*", "no known name")

_FOLDERS = (
    (FolderRole.SKIPPED, r"\..*|__pycache__|site-packages|node_modules|.*\.dist-info", "hidden, or packages"),
    (FolderRole.SKIPPED, file_names.BATCHES, "the batches that the recorder saved"),
    (FolderRole.SECOND_RUN, f"{file_names.APART}.*", "a run that found the journal taken"),
    (FolderRole.CHECKPOINT, _CHECKPOINT, "named as a checkpoint"),
    (FolderRole.STEP, r"(epoch=[0-9]+-)?(step|iter|iteration)[-_=]?[0-9]+", "named for a step"),
    (FolderRole.FOR_CHECKPOINTS, r".*(checkpoint|ckpt|global_step).*", "named for checkpoints"),
    (FolderRole.COPIES, "wandb", "W&B's folder"),
    (FolderRole.NO_LOGS, r"v?env|artifacts|code|media|params|tags", "packages, or a tracker's attachments"),
    # Keras and `add_scalars` write their evaluations to a folder beside the training's.
    (FolderRole.NO_LOGS, r"(.*loss_)?(e?val|valid(ation)?)|loss_test", "an evaluation's output"),
)

TENSOR_ROLES = frozenset({_R.GRADIENTS, _R.WEIGHTS, _R.OPTIMIZER, _R.LIKELY_WEIGHTS, _R.TENSORS})
LOG_ROLES = frozenset({_R.TRAINER_STATE, _R.EVENTS, _R.MLFLOW, _R.TABLE, _R.UNNAMED_TABLE, _R.PRINTED})


def file_role(path: str, neighbours: Sequence[str] | None = None) -> tuple[FileRole, str]:
    """A file's role and the reason for it. Without `neighbours`, its folder is listed if a rule needs that."""
    name, folder = file_names.plain_name(path), os.path.dirname(stores.absolute(path))
    for rule in _rules_inside(folder):
        if not rule.name.fullmatch(name):
            continue
        if rule.beside and neighbours is None:
            neighbours = stores.readable_names(folder)
        if not rule.beside or any(map(rule.beside.fullmatch, neighbours or ())):
            return rule.role, rule.reason
    return _UNKNOWN.role, _UNKNOWN.reason


@lru_cache(maxsize=8)
def _rules_inside(folder: str) -> list[Rule]:
    return [rule for rule in _FILES if not rule.inside or rule.inside.search(folder.lower())]


def folder_role(path: str) -> tuple[FolderRole, str]:
    """A folder's role and the reason for it."""
    name = os.path.basename(stores.absolute(path)).lower()
    matches = (
        (role, reason)
        for role, pattern, reason in _FOLDERS
        if re.fullmatch(pattern, name) or re.fullmatch(pattern, file_names.title(name))
    )
    return next(matches, (FolderRole.OTHER, "no known name"))
