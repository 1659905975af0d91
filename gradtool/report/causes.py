"""The well-known ways to a NaN with their usual fixes, and the reasons why a replay may not tell."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    meaning: str
    fix: str


_BF16 = "Use bf16, or keep this module in float32. No loss scale helps."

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
        "Drop samples with no label, as truncation can leave them, or sum and divide by count.clamp(min=1).",
    ),
    "masked_label": Cause(
        "a label has a probability of 0",
        "Do not mask the logit of a label, and check the labels against the mask.",
    ),
    "impossible_alignment": Cause(
        "a target is too long for its input",
        "Drop such samples, or downsample less, or pass zero_infinity=True.",
    ),
    "empty": Cause("the mean of nothing is 0 / 0", "Sum, and divide by count.clamp(min=1)."),
    "no_spread": Cause("the slope of a standard deviation is infinite at 0", "Use (x.var() + eps).sqrt()."),
    "one_value": Cause(
        "the unbiased variance of one value is 0 / 0",
        "Pass correction=0, or drop a last batch of one sample.",
    ),
    "decomposition": Cause(
        "the matrix is singular, or has repeated eigenvalues or singular values",
        "Add a small jitter to its diagonal, and decompose in float64.",
    ),
    "root_of_zero": Cause(
        "a root has an infinite slope at 0, and a negative power a pole",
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
        "this function has an infinite slope at 1 and -1, and no value beyond its range",
        "Clamp the input to just inside the range, as in x.clamp(-1 + 1e-6, 1 - 1e-6).",
    ),
    "division_by_zero": Cause(
        "the divisor is 0",
        "Clamp the divisor, or add an epsilon that is above 0 in its type; 1e-8 is 0 in fp16.",
    ),
    "zero_vector": Cause(
        "a vector of zeros has no direction", "Add an epsilon to it, or mask such entries first."
    ),
    "fp16_overflow": Cause("the result is beyond 65,504, the limit of fp16", _BF16),
    "exp_overflow": Cause(
        "the exponential overflows",
        "Use logsumexp or softplus, or subtract the maximum first, or clamp the input.",
    ),
    "overflow": Cause(
        "the result is beyond the range of its type",
        "See whether these values have been growing, as with too high a learning rate, or come from the data.",
    ),
    "uninitialised": Cause("unwritten memory is used as it was", "Fill it first, or use torch.zeros."),
    "uninitialised_masked_late": Cause(
        "its result has unwritten memory, which is masked only after other operations have used it",
        "Mask the result of this operation at once, with torch.where or masked_fill, before anything multiplies it.",
    ),
    "kernel": Cause(
        "a kernel outside torch wrote it, into memory that this line allocates or next uses",
        "Run the kernel's plain PyTorch version on the saved batch, and compare.",
    ),
    "number": Cause(
        "Python computed that number, so the trace ends here",
        "Look at where the number comes from, such as .item(), a schedule or numpy.",
    ),
    "unfilled_buffer": Cause(
        "the step only reads it",
        "Look at how it is initialised or loaded: to_empty fills in nothing, and a checkpoint has no buffer that is "
        "not persistent.",
    ),
    "zero_gradient": Cause(
        "dividing by the norm of such a gradient gives 0 / 0",
        "Add an epsilon to the norm, or leave out weights whose gradient is zero.",
    ),
    "buffer": Cause(
        "training may not notice, but evaluation will",
        "Look for huge values in this step's batch, and restore the buffer from a checkpoint.",
    ),
    "moments": Cause(
        "an Inf there freezes its weight for good, and a NaN spoils it",
        "Clip the gradients, and keep the optimizer's state in float32. After a resume, check the checkpoint.",
    ),
    "epsilon": Cause(
        "the optimizer's epsilon is 0 in fp16",
        "Keep the weights in float32 under autocast, or use bf16, or set eps to 1e-4.",
    ),
    "rate": Cause("the learning rate is not finite", "Look at the schedule."),
    "state": Cause(
        "the optimizer's state for it is nonfinite or negative",
        "Look at the optimizer's state, above all after a resume, and keep it in float32.",
    ),
    "edited": Cause(
        "the gradient turned nonfinite between backward and the update",
        "Look at what clips, scales or normalises the gradients.",
    ),
}

OBSTACLES = {
    "sharded": "It was not replayed: the step runs a model whose weights cannot be gathered.",
    "too_large": "It was not replayed: the model's whole weights do not fit beside a rank's own.",
    "absent": "It was not replayed: a sharded model needs all its ranks. If they had left, use --replay always.",
    "alone": "It was not replayed: the script gave the step up before the model's other ranks had seen the NaN.",
    "in_backward": "It was not replayed: the weights were updated within backward, before the NaN was seen.",
    "collective": "It was not replayed: the step talks to other ranks, which would have to take part.",
    "untaped": "A replay could not tell more: part of the step ran in another thread, or before recording began.",
    "compiled": "It was not replayed: a function was compiled before the recorder was made. Compile it after.",
    "too_long": "A replay could not tell more: only the last of this step's batches were kept.",
    "changed": "It was not replayed: the batch has been overwritten, by the model or the loop.",
    "deferred": "The step is replayed when the script ends, to find the line. --replay always does that at once.",
    "not_replayed": "It was not replayed, since the run survived it. --replay always replays such steps at once.",
    "never": "It was not replayed, since replays are switched off.",
    "old_torch": "It was not replayed: this torch lacks something that a replay needs.",
    "later_weights": "A replay with later weights was finite; the step's were too large to keep. Use --replay always.",
    "cudnn_dropout": "A replay was finite, but it had other dropout masks: cuDNN keeps an RNN's to itself.",
    "own_generator": "A replay was finite, but the model draws from a generator of its own, whose state was not kept.",
    "stateful": "A replay was finite, but it began from where the step had left a counter or the like.",
    "borrowed": "A replay could not tell more: a module was called with other weights than its own.",
    "received": "A replay could not tell more: it was in a tensor that may have come from another rank.",
    "unheard": "This rank's replay was finite, but not every rank is recording in step with it.",
    "differs": "A replay gave another loss, so the step depends on state that was not kept.",
    "eager": "A replay without torch.compile was finite: suspect the compiler, or its own dropout masks.",
    "read": "A replay was finite, and the gradients had been touched since backward. Record before any clipping.",
    "other_loss": "The loss that went into backward was finite, and so are the gradients.",
    "raised": "A replay raised an exception. If it came after the script had cleaned up, use --replay always.",
}
