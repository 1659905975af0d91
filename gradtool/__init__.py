"""Finds what went wrong in a training run, and measures and clips gradients.

The names here are the public API; the submodules are not. Each name is imported when it is first used, so
`import gradtool` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradtool.version import __version__ as __version__

_EXPORTS = {
    "errors": ["GradtoolError", "NonfiniteError", "TrainingFaultError"],
    "post_mortem": ["compare", "diagnose", "load_run"],
    "strategies": [
        "AGC",
        "Adaptive",
        "AutoClip",
        "ClipperStats",
        "ClippingResult",
        "GlobalNorm",
        "PerTensorNorm",
        "ValueClip",
        "ZClip",
    ],
    "training.clipping": ["GradientClipping", "TensorGradientClipper", "clip_grad_norm_", "clip_grad_value_"],
    "training.groups": [
        "param_add",
        "param_copy",
        "param_diff",
        "param_dot",
        "param_flatten",
        "param_is_finite",
        "param_mult",
        "param_neg",
        "param_norm",
        "param_numel",
        "param_reshape_like",
        "param_scalar_prod",
        "param_scaled_add",
        "param_sizes",
        "param_transpose",
        "param_zero_like",
    ],
    "training.norms": ["get_total_norm"],
    "recorder.manual": ["Recorder"],
    "recorder.explain": ["explain"],
    "training.saving": ["load_grads", "save_grads"],
}
# Each needs the extra named beside it, so `from gradtool import *` leaves them out.
_OPTIONAL = {
    "LightningRecorder": ("recorder.callbacks.lightning", "lightning"),
    "TrainerRecorder": ("recorder.callbacks.trainer", "transformers"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from gradtool.errors import GradtoolError as GradtoolError
    from gradtool.errors import NonfiniteError as NonfiniteError
    from gradtool.errors import TrainingFaultError as TrainingFaultError
    from gradtool.post_mortem import compare as compare
    from gradtool.post_mortem import diagnose as diagnose
    from gradtool.post_mortem import load_run as load_run
    from gradtool.recorder.callbacks.lightning import LightningRecorder as LightningRecorder
    from gradtool.recorder.callbacks.trainer import TrainerRecorder as TrainerRecorder
    from gradtool.recorder.explain import explain as explain
    from gradtool.recorder.manual import Recorder as Recorder
    from gradtool.strategies import AGC as AGC
    from gradtool.strategies import Adaptive as Adaptive
    from gradtool.strategies import AutoClip as AutoClip
    from gradtool.strategies import ClipperStats as ClipperStats
    from gradtool.strategies import ClippingResult as ClippingResult
    from gradtool.strategies import GlobalNorm as GlobalNorm
    from gradtool.strategies import PerTensorNorm as PerTensorNorm
    from gradtool.strategies import ValueClip as ValueClip
    from gradtool.strategies import ZClip as ZClip
    from gradtool.training.clipping import GradientClipping as GradientClipping
    from gradtool.training.clipping import TensorGradientClipper as TensorGradientClipper
    from gradtool.training.clipping import clip_grad_norm_ as clip_grad_norm_
    from gradtool.training.clipping import clip_grad_value_ as clip_grad_value_
    from gradtool.training.groups import param_add as param_add
    from gradtool.training.groups import param_copy as param_copy
    from gradtool.training.groups import param_diff as param_diff
    from gradtool.training.groups import param_dot as param_dot
    from gradtool.training.groups import param_flatten as param_flatten
    from gradtool.training.groups import param_is_finite as param_is_finite
    from gradtool.training.groups import param_mult as param_mult
    from gradtool.training.groups import param_neg as param_neg
    from gradtool.training.groups import param_norm as param_norm
    from gradtool.training.groups import param_numel as param_numel
    from gradtool.training.groups import param_reshape_like as param_reshape_like
    from gradtool.training.groups import param_scalar_prod as param_scalar_prod
    from gradtool.training.groups import param_scaled_add as param_scaled_add
    from gradtool.training.groups import param_sizes as param_sizes
    from gradtool.training.groups import param_transpose as param_transpose
    from gradtool.training.groups import param_zero_like as param_zero_like
    from gradtool.training.norms import get_total_norm as get_total_norm
    from gradtool.training.saving import load_grads as load_grads
    from gradtool.training.saving import save_grads as save_grads
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES and name not in _OPTIONAL:
            raise AttributeError(f"module 'gradtool' has no attribute '{name}'")
        module, extra = _OPTIONAL.get(name) or (_MODULES[name], None)
        try:
            globals()[name] = getattr(import_module(f"gradtool.{module}"), name)
        except ModuleNotFoundError as error:
            if extra is None:
                raise
            raise ImportError(
                f'{name} needs an extra. In your clone of gradtool: pip install ".[{extra}]"'
            ) from error
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
