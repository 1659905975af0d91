"""The recorder as a callback for the Hugging Face Trainer."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from gradtool.recorder.automatic import AutomaticRecorder
from gradtool.recorder.callbacks.fits import trainer_fit
from gradtool.recorder.settings import Settings
from gradtool.training.saving import PathLike


class TrainerRecorder(TrainerCallback):
    """Records a Trainer's run. Takes Recorder's arguments without the model. Steps count from 1, as in its log."""

    def __init__(self, folder: PathLike, every: int | None = None, **options: Any) -> None:
        self._settings = Settings(folder, every, **options)
        self._recorder: AutomaticRecorder | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._recorder = self._recorder or AutomaticRecorder(self._settings)
        self._recorder.begin_fit(trainer_fit(parts["model"], parts["optimizer"], state, args))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._recorder:
            self._recorder.close()
            self._recorder = None
