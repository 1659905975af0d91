"""The recorder as a Lightning callback."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from gradtool.recorder.automatic import AutomaticRecorder
from gradtool.recorder.callbacks.fits import lightning_fit
from gradtool.recorder.settings import Settings
from gradtool.training.saving import PathLike


class LightningRecorder(Callback):
    """Records a Lightning run. Takes Recorder's arguments without the model. Steps count from 0, as in metrics.csv."""

    def __init__(self, folder: PathLike, every: int | None = None, **options: Any) -> None:
        self._settings = Settings(folder, every, **options)
        self._recorder: AutomaticRecorder | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder = AutomaticRecorder(self._settings)
        self._recorder.begin_fit(lightning_fit(trainer))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        if self._recorder:
            self._recorder.close(error)
            self._recorder = None
