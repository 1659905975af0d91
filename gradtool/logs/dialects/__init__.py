"""A file for each writer of logs. Its `read` gives None for a table that is not that writer's."""

from __future__ import annotations

from gradtool.logs.dialects import (
    detectron2,
    fairseq,
    general,
    keras,
    lightning,
    megatron,
    nanogpt,
    openmmlab,
    torchtitan,
    trainer,
    ultralytics,
    verl,
)
from gradtool.logs.table import Table

_DIALECTS = (
    trainer.read,
    megatron.read,
    torchtitan.read,
    verl.read,
    fairseq.read,
    detectron2.read,
    openmmlab.read,
    ultralytics.read,
    keras.read,
    nanogpt.read,
    lightning.read,
)


def reading_of(table: Table) -> general.Reading:
    return next(filter(None, (read(table) for read in _DIALECTS)), None) or general.read(table)
