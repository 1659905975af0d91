"""One small training, with a switch for each way in which two runs can differ."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.recorder.loops import recording

STEPS, BATCH, LENGTH, VOCABULARY = 10, 8, 12, 40


class Model(nn.Module):
    def __init__(self, norm_eps=1e-5, dropout=0.0, untied=False, checkpointed=False, detached=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 24)
        self.norm, self.drop = nn.LayerNorm(24, norm_eps), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))
        self.head = nn.Linear(24, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.head.weight = nn.Parameter(self.embed.weight.detach().clone()) if untied else self.embed.weight
        self.checkpointed, self.detached = checkpointed, detached

    def forward(self, input_ids, attention_mask):
        hidden = self.drop(self.norm(self.embed(input_ids)))
        branch = checkpoint(self.mlp, hidden, use_reentrant=True) if self.checkpointed else self.mlp(hidden)
        return self.head(hidden + (branch.detach() if self.detached else branch))


def batch_at(step):
    generator = torch.Generator().manual_seed(step)
    starts, lengths = (
        torch.randint(*span, (BATCH, 1), generator=generator) for span in [(1, 25), (3, LENGTH)]
    )
    mask = torch.arange(LENGTH) < lengths
    tokens = (starts + torch.arange(LENGTH)).masked_fill(~mask, VOCABULARY - 1)
    return tokens, mask.long(), (tokens + 1).masked_fill(~mask, -100)


def train(
    folder, *switches, seed=0, steps=range(STEPS), micro=1, state=None, optimizer=None, **model_options
):
    """Returns what a checkpoint would hold. `state` is such a one, to resume from."""
    has = switches.__contains__
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(seed)
    model = wrapped = Model(**model_options)
    if has("renamed"):
        wrapped = nn.ModuleDict({"net": model})
    if has("fsdp"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    elif has("ddp"):
        model = wrapped = nn.parallel.DistributedDataParallel(model)
    options = {"lr": 0.01} | (optimizer or {})
    optimizer = (torch.optim.SGD if has("sgd") else torch.optim.AdamW)(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + max(step - 3, 0) / 100))
    scaler = torch.amp.GradScaler("cpu", 512, enabled=has("scaled"))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name, saved in (state or {}).items():
        parts[name].load_state_dict(saved)
    with recording(folder, optimizer):
        for step in steps:
            whole = batch_at(step + 100 * (has("other_data") and step >= 4))
            model.train(not (has("eval") and step >= 6))
            if has("detached_late"):
                model.detached = step >= 6
            for part in torch.arange(BATCH)[rank::world].chunk(micro):
                length = int(whole[1][part].sum(1).max()) if has("trimmed") else LENGTH
                tokens, mask, labels = (one[part, :length] for one in whole)
                with torch.autocast("cpu", torch.bfloat16, has("bf16")):
                    logits = model(input_ids=tokens, attention_mask=mask)
                labels = labels.roll(1, 0) if has("swapped_labels") else labels
                loss = nn.functional.cross_entropy(
                    logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"
                )
                loss = loss / (mask.sum() * micro if has("mean_of_means") else whole[1].sum() / world)
                scaler.scale(loss * micro if has("undivided") or has("divided_by_hand") else loss).backward()
            trained = [weight for weight in wrapped.parameters() if weight.grad is not None]
            for weight in trained if has("divided_by_hand") or has("reduced_by_hand") else ():
                if world > 1:
                    dist.all_reduce(weight.grad)
                weight.grad /= micro if has("divided_by_hand") else (1 if has("summed") else world)
            if has("clipped"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if has("clipped_by_hand"):
                norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
                for weight in model.parameters():
                    weight.grad *= (0.1 / (norm + 1e-6)).clamp(max=1)
            optimizer.step()
            optimizer.zero_grad()
            if not has("no_scheduler"):
                scheduler.step()
    return {name: part.state_dict() for name, part in parts.items()}
