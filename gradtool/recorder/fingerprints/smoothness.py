"""Tells whether a loss is a smooth function of the weights, so that rounding cannot make its gradient jump."""

from __future__ import annotations

import re
from typing import Any

from gradtool.recorder.trace.graph import LossGraph, keeps_values, operation_of

# Any other operation may have a kink, as ReLU, max and clamp do, or hide one, as a custom Function can.
_SMOOTH = re.compile(
    r"AccumulateGrad|Add|Sub|Rsub|Neg|Mul|Div|Pow|Sqrt|Rsqrt|Exp|Log|Log1P|Sin|Cos|Erf|Mean|Sum|Var|Cumsum"
    r"|Mm|Bmm|Mv|Addmm|Baddbmm|Convolution|Embedding|(Adaptive)?AvgPool.D|Upsample\w+"
    r"|Tanh|Sigmoid|Gelu|Silu|Mish|Softplus|(Safe|Log)?Softmax|LogSigmoid|Logsumexp"
    r"|(Native|Cudnn|Fused)(Layer|Batch|Group|Rms)Norm|NativeDropout|ScaledDotProduct\w+"
    r"|Cat|Stack|Repeat|Roll|Flip|Gather|IndexSelect|MaskedFill|ConstantPadNd|UnsafeSplit"
    r"|NllLoss(2D)?|MseLoss|BinaryCrossEntropy(WithLogits)?"
)


def is_smooth(roots: Any) -> bool:
    one_of_each = {type(node): node for node in LossGraph(roots).nodes}.values()
    return bool(one_of_each) and all(
        keeps_values(node) or _SMOOTH.fullmatch(operation_of(node)) for node in one_of_each
    )
