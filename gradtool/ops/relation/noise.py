"""A model of the rounding noise in a backward pass, and how far each tensor's error exceeds it.

Near the loss, the precision bounds the noise. Deeper layers inherit it, and a trained model can amplify it a
hundredfold, but only gradually. So the layers already passed predict the noise of the next. Noise also has no
preferred direction, so it changes a gradient's direction at least about as much as its length. A bug therefore shows
as an error that is too large from the start, as a jump in the error, or as a change of length.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gradtool.ops.relation.precisions import Precision
from gradtool.ops.relation.tensor_diffs import TensorDiff

ERROR_JUMP_FACTOR = 8  # a layer differs if its error is this many times that of the layers before it
_LENGTH_FACTOR = 2.5  # or if its change of length is this many times its change of direction
VECTOR_NOISE_FACTOR = 4  # vectors and experts are allowed this many times the noise of a matrix
_WINDOW = 7  # the number of recent matrices that set the expected noise
_NEAREST_TO_LOSS = 3  # the number of tensors that count as nearest to the loss


def relu_flip_error(forward: float) -> float:
    """The gradient error from flipped ReLUs: forward noise of d flips a fraction d, for an error near sqrt(d)."""
    return 3 * math.sqrt(forward)


class Noise(NamedTuple):
    """The noise that is expected in one precision."""

    precision: Precision
    relu_flips: float = 0.0  # the error allowed for flipped ReLUs; see `relu_flip_error`

    def with_relu_flips(self, diffs: Sequence[TensorDiff], factor: float) -> Noise:
        """Also allows for flipped ReLUs, with the forward noise estimated from the tensors nearest to the loss."""
        forward = median([diff.error(factor).total for diff in nearest_to_loss(diffs)] or [0.0])
        if not 0 < forward <= self.precision.most:
            return self
        return self._replace(relu_flips=relu_flip_error(max(forward, self.precision.least)))

    def excesses(self, diffs: Sequence[TensorDiff], factor: float, limit: float = 1.0) -> Iterator[float]:
        """Yields each tensor's error divided by the allowed noise, so that a value above 1 is unexplained.

        Tensors above `limit` do not update the expected noise.
        """
        least, most = self.precision.least, max(self.precision.most, self.relu_flips)
        has_matrices = any(diff.is_low_noise for diff in diffs)
        totals, lengths, angles = (deque[float](maxlen=_WINDOW) for _ in range(3))
        level, recent_length, recent_angle = most / 2, 0.0, 0.0
        for diff in diffs:
            if diff.is_mismatched:
                yield math.inf
                continue
            error = diff.error(factor)
            total = max(error.total - error.stored, 0.0)
            is_low_noise = diff.is_low_noise or not has_matrices
            length = min(abs(error.length - recent_length), abs(error.length)) - error.stored
            angle = max(error.angle, recent_angle if angles or is_low_noise else level, least)
            excess = max(
                total / max(ERROR_JUMP_FACTOR * level, ERROR_JUMP_FACTOR * least, self.relu_flips),
                length / (_LENGTH_FACTOR * angle),
            )
            if not is_low_noise:
                excess /= VECTOR_NOISE_FACTOR
            elif excess <= limit and len(totals) < _WINDOW:
                excess = max(excess, median([*totals, total]) / most)
            if is_low_noise and excess <= limit:
                totals.append(total)
                lengths.append(error.length)
                angles.append(error.angle)
                level, recent_length, recent_angle = median(totals), median(lengths), median(angles)
            yield excess

    def excess_of_factor(self, diffs: Sequence[TensorDiff], factor: float) -> float:
        """How far `factor` is from 1, divided by what noise allows.

        Noise can cause a common factor, since an error in the loss's own gradient rescales all tensors alike.
        """
        if factor < 0:
            return math.inf
        errors = [diff.error(factor) for diff in reliable(diffs)]
        noise = median([max(_LENGTH_FACTOR * error.angle, error.stored) for error in errors] or [0.0])
        return abs(math.log(factor)) / max(noise, self.precision.most / 2)


def peak_error(diffs: Sequence[TensorDiff], factor: float) -> float:
    """The largest moving median of the matrices' errors, less what the stored dtypes explain."""
    measured = (diff.error(factor) for diff in reliable(diffs))
    errors = [error.total - error.stored for error in measured] or [0.0]
    return max(median(errors[at : at + _WINDOW]) for at in range(max(len(errors) - _WINDOW + 1, 1)))


def nearest_to_loss(diffs: Sequence[TensorDiff]) -> list[TensorDiff]:
    """The first few tensors after the loss that are not mostly noise."""
    return [diff for diff in diffs[: 4 * _NEAREST_TO_LOSS] if diff.ratio][:_NEAREST_TO_LOSS]


def reliable(diffs: Sequence[TensorDiff]) -> list[TensorDiff]:
    """The tensors with the most reliable errors: the matrices if there are any, and otherwise all comparable ones."""
    comparable = [diff for diff in diffs if not diff.is_mismatched]
    return [diff for diff in comparable if diff.is_low_noise] or comparable
