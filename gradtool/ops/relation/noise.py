"""What rounding does to a backward pass, and by how much each tensor goes beyond that.

Near the loss, the precision limits the noise. From there it is handed from layer to layer, and a trained model can
amplify it a hundredfold, but by degrees: the layers that the pass has been through say how much the next may have.
And noise has no direction of its own, so it turns a gradient at least about as much as it stretches it. A bug shows
as an error that is too large from the start, as a jump in the error, or as a stretch.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gradtool.ops.relation.gaps import Gap
from gradtool.ops.relation.precisions import Precision

JUMP = 8  # times the noise of the last layers
_STRETCH = 2.5  # times the turn
UNSTEADY = 4  # times what a matrix may have
_REMEMBERED = 7  # matrices
_OPENING = 3  # tensors


def relu_flip_error(forward: float) -> float:
    """Noise of d in the forward pass flips a share d of the ReLUs, and so turns the gradient by about sqrt(d)."""
    return 3 * math.sqrt(forward)


class Noise(NamedTuple):
    precision: Precision
    tipping: float = 0.0  # see `relu_flip_error`

    def with_tipping(self, gaps: Sequence[Gap], factor: float) -> Noise:
        forward = median([gap.against(factor).whole for gap in opening(gaps)] or [0.0])
        if not 0 < forward <= self.precision.most:
            return self
        return self._replace(tipping=relu_flip_error(max(forward, self.precision.least)))

    def excesses(self, gaps: Sequence[Gap], factor: float, limit: float = 1.0) -> Iterator[float]:
        """For each tensor, its error over what noise explains. Those beyond `limit` are not learnt from."""
        least, most = self.precision.least, max(self.precision.most, self.tipping)
        has_matrices = any(gap.is_steady for gap in gaps)
        wholes, stretches, turns = (deque[float](maxlen=_REMEMBERED) for _ in range(3))
        level, stretched, turned = most / 2, 0.0, 0.0
        for gap in gaps:
            if gap.is_broken:
                yield math.inf
                continue
            error = gap.against(factor)
            whole = max(error.whole - error.stored, 0.0)
            is_steady = gap.is_steady or not has_matrices
            stretch = min(abs(error.stretch - stretched), abs(error.stretch)) - error.stored
            turn = max(error.turn, turned if turns or is_steady else level, least)
            excess = max(
                whole / max(JUMP * level, JUMP * least, self.tipping),
                stretch / (_STRETCH * turn),
            )
            if not is_steady:
                excess /= UNSTEADY
            elif excess <= limit and len(wholes) < _REMEMBERED:
                excess = max(excess, median([*wholes, whole]) / most)
            if is_steady and excess <= limit:
                wholes.append(whole)
                stretches.append(error.stretch)
                turns.append(error.turn)
                level, stretched, turned = median(wholes), median(stretches), median(turns)
            yield excess

    def excess_of_factor(self, gaps: Sequence[Gap], factor: float) -> float:
        """An error in the loss's own gradient stretches all tensors alike, so noise has a factor too."""
        if factor < 0:
            return math.inf
        errors = [gap.against(factor) for gap in witnesses(gaps)]
        noise = median([max(_STRETCH * error.turn, error.stored) for error in errors] or [0.0])
        return abs(math.log(factor)) / max(noise, self.precision.most / 2)


def peak_of(gaps: Sequence[Gap], factor: float) -> float:
    """The error of the worst run of matrices, less what storing them explains."""
    errors = [error.whole - error.stored for error in (gap.against(factor) for gap in witnesses(gaps))] or [
        0.0
    ]
    return max(median(errors[at : at + _REMEMBERED]) for at in range(max(len(errors) - _REMEMBERED + 1, 1)))


def opening(gaps: Sequence[Gap]) -> list[Gap]:
    """The tensors nearest to the loss."""
    return [gap for gap in gaps[: 4 * _OPENING] if gap.ratio][:_OPENING]


def witnesses(gaps: Sequence[Gap]) -> list[Gap]:
    """The tensors that speak for the whole."""
    sound = [gap for gap in gaps if not gap.is_broken]
    return [gap for gap in sound if gap.is_steady] or sound
