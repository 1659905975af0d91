"""The well-known causes of a NaN with their usual fixes, and the reasons why a replay may not find the origin."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    meaning: str
    fix: str


CAUSES = {
    "all_masked": Cause(
        "every key is masked",
        "Leave each row one key, or drop empty samples, or mask with torch.finfo(dtype).min in place of -inf.",
    ),
    "mask_arithmetic": Cause(
        "arithmetic on -inf, such as 0 * inf or inf - inf, is NaN",
        "Take the masked entries out before this operation, or mask with torch.finfo(dtype).min.",
    ),
    "dropped": Cause(
        "the forward pass drops the result there, but the backward pass multiplies it by 0",
        "Mask the input of this operation, not its result: f(torch.where(ok, x, a_safe_value)).",
    ),
    "labels_ignored": Cause(
        "every label is ignored",
        "Drop samples that have no label, as after truncation, or sum and divide by count.clamp(min=1).",
    ),
    "masked_label": Cause(
        "a label has a probability of 0",
        "Do not mask the logit of a label, and check the labels against the mask.",
    ),
    "impossible_alignment": Cause(
        "a target is too long for its input",
        "Drop such samples, or downsample less, or pass zero_infinity=True.",
    ),
    "empty": Cause("the mean of an empty tensor is 0 / 0", "Sum, and divide by count.clamp(min=1)."),
    "no_spread": Cause(
        "the gradient of a standard deviation is infinite at 0", "Use (x.var() + eps).sqrt()."
    ),
    "one_value": Cause(
        "the unbiased variance of one value is 0 / 0",
        "Pass correction=0, or drop a last batch of one sample.",
    ),
    "decomposition": Cause(
        "the matrix is singular, or has repeated eigenvalues or singular values",
        "Add a small jitter to its diagonal, and decompose in float64.",
    ),
    "root_of_zero": Cause(
        "at 0, a root has an infinite gradient, and a negative power is infinite",
        "Add an epsilon inside, as in (x + 1e-8).sqrt(), or clamp x to a minimum above 0.",
    ),
    "root_of_negative": Cause(
        "a negative number has no real root",
        "Clamp the input to a minimum above 0. If torch.where picks the result, clamp before it.",
    ),
    "log_of_zero": Cause(
        "the logarithm of 0 is -inf",
        "Use log_softmax, logsigmoid or a loss that takes logits, or clamp the input to a minimum above 0.",
    ),
    "log_of_negative": Cause(
        "a negative number has no logarithm",
        "Clamp the input to a minimum above 0. If torch.where picks the result, clamp before it.",
    ),
    "angle": Cause(
        "this function has an infinite gradient at 1 and -1, and is undefined outside its domain",
        "Clamp the input to just inside the domain, as in x.clamp(-1 + 1e-6, 1 - 1e-6).",
    ),
    "division_by_zero": Cause(
        "the divisor is 0",
        "Clamp the divisor, or add an epsilon that is above 0 in its dtype; 1e-8 is 0 in fp16.",
    ),
    "zero_vector": Cause(
        "a vector of zeros has no direction", "Add an epsilon to it, or mask such entries first."
    ),
    "fp16_overflow": Cause(
        "the result is beyond 65,504, the limit of fp16",
        "Use bf16, or keep this module in float32. A loss scale does not help.",
    ),
    "exp_overflow": Cause(
        "the exponential overflows",
        "Use logsumexp or softplus, or subtract the maximum first, or clamp the input.",
    ),
    "overflow": Cause(
        "the result is beyond the range of its dtype",
        "Check whether these values have been growing, as with too high a learning rate, or come from the data.",
    ),
    "uninitialised": Cause(
        "uninitialised memory is used", "Fill the tensor first, or create it with torch.zeros."
    ),
    "uninitialised_masked_late": Cause(
        "its result has uninitialised memory, which is masked only after other operations have used it",
        "Mask the result of this operation at once, with torch.where or masked_fill, before anything multiplies it.",
    ),
    "kernel": Cause(
        "a kernel outside torch wrote it, into memory that this line allocates or next uses",
        "Run the kernel's plain PyTorch version on the saved batch, and compare.",
    ),
    "number": Cause(
        "Python computed that number, so the trace ends here",
        "Check where the number comes from, such as .item(), a schedule or numpy.",
    ),
    "unfilled_buffer": Cause(
        "the step only reads this buffer, so it was nonfinite before",
        "Check how it is initialised or loaded: to_empty sets no values, and a checkpoint does not store a "
        "non-persistent buffer.",
    ),
    "zero_gradient": Cause(
        "dividing by the norm of such a gradient gives 0 / 0",
        "Add an epsilon to the norm, or leave out weights whose gradient is zero.",
    ),
    "buffer": Cause(
        "training may be unaffected, but evaluation uses this buffer",
        "Look for huge values in this step's batch, and restore the buffer from a checkpoint.",
    ),
    "moments": Cause(
        "an Inf there stops its weight from training, and a NaN makes the weight NaN",
        "Clip the gradients, and keep the optimizer's state in float32. After a resume, check the checkpoint.",
    ),
    "epsilon": Cause(
        "the optimizer's epsilon is 0 in fp16",
        "Keep the weights in float32 under autocast, or use bf16, or set eps to 1e-4.",
    ),
    "rate": Cause("the learning rate is not finite", "Check the learning rate schedule."),
    "state": Cause(
        "the optimizer's state for this weight is nonfinite or negative",
        "Check the optimizer's state, especially after a resume, and keep it in float32.",
    ),
    "edited": Cause(
        "the gradient turned nonfinite between backward and the update",
        "Check the code that clips, scales or normalises the gradients.",
    ),
}

_NOT_REPLAYED, _INCOMPLETE = "The step was not replayed:", "The replay could not find the origin:"

OBSTACLES = {
    "sharded": f"{_NOT_REPLAYED} it runs a sharded model whose weights cannot be gathered.",
    "too_large": f"{_NOT_REPLAYED} the gathered weights would not fit in this rank's free memory.",
    "absent": f"{_NOT_REPLAYED} a sharded model needs all its ranks. If some had exited, use --replay always.",
    "alone": f"{_NOT_REPLAYED} the script abandoned it before the model's other ranks had seen the NaN.",
    "in_backward": f"{_NOT_REPLAYED} the weights were updated during backward, before the NaN was seen.",
    "collective": f"{_NOT_REPLAYED} it calls a collective, which other ranks would have to join.",
    "compiled": f"{_NOT_REPLAYED} a function was compiled before the recorder was created. Compile it after.",
    "changed": f"{_NOT_REPLAYED} the model or the loop has overwritten the batch.",
    "not_replayed": f"{_NOT_REPLAYED} the run survived it. --replay always replays such steps at once.",
    "never": f"{_NOT_REPLAYED} replays are switched off.",
    "old_torch": f"{_NOT_REPLAYED} this version of torch lacks a function that a replay needs.",
    "deferred": "The step is replayed when the script ends, to find the line. --replay always does that at once.",
    "untaped": f"{_INCOMPLETE} part of the step ran in another thread, or before recording began.",
    "too_long": f"{_INCOMPLETE} only the last of this step's micro-batches were kept.",
    "borrowed": f"{_INCOMPLETE} a module was called with substituted weights, as by functional_call.",
    "received": f"{_INCOMPLETE} the NaN was in a tensor that may have come from another rank.",
    "later_weights": "A replay with later weights was finite; the step's were too large to keep. Use --replay always.",
    "cudnn_dropout": "A replay was finite, but with other dropout masks: cuDNN does not expose an RNN's dropout state.",
    "own_generator": "A replay was finite, but the model uses its own random generator, whose state was not saved.",
    "stateful": "A replay was finite, but the step had already changed some state of the model, such as a counter.",
    "unheard": "This rank's replay was finite, but not every other rank reported its result.",
    "differs": "A replay gave a different loss, so the step depends on state that was not saved.",
    "eager": "A replay without torch.compile was finite: suspect the compiler, or its different dropout masks.",
    "read": "A replay was finite, but the script accessed the gradients after backward. Record before any clipping.",
    "other_loss": "The loss that was passed to backward is finite, and so are the gradients.",
    "raised": "A replay raised an exception. If the script had already cleaned up by then, use --replay always.",
}
