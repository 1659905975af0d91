"""An optimizer's numbered state gets its parameters' names, and never a wrong one."""

import pytest
import torch
import transformers
from safetensors.torch import save_model
from torch import nn

from gradtool.layers.registration import registered_order, with_uncertain_order

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
KNOWN = {
    "llama": transformers.AutoModelForCausalLM,
    "qwen2": transformers.AutoModelForCausalLM,
    "qwen3": transformers.AutoModelForCausalLM,
    "gemma2": transformers.AutoModelForCausalLM,
    "gpt2": transformers.AutoModelForCausalLM,
    "bert": transformers.AutoModelForSequenceClassification,
    "distilbert": transformers.AutoModelForSequenceClassification,
}


def model_of(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
    return KNOWN.get(kind, transformers.AutoModelForCausalLM).from_config(config)


@pytest.mark.parametrize("kind", KNOWN)
def test_the_known_orders_are_those_of_transformers(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the model")
    with torch.device("meta"):
        names = [name for name, _ in model_of(kind).named_parameters()]
    unsure = with_uncertain_order(names)
    assert bool(unsure) == (kind == "gemma2")
    for ours, theirs in zip(registered_order(sorted(names)), names, strict=True):
        assert ours == theirs or {ours, theirs} <= unsure


def train(model, folder, saves, groups=None):
    """Saves as the Trainer does, and returns the last first moment of each parameter."""
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        groups or [{"params": [p for p in trained if (p.ndim > 1) == decays]} for decays in (True, False)]
    )
    for step in range(1, max(saves) + 1):
        ids = torch.randint(64, (4, 12))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in saves:
            (checkpoint := folder / f"checkpoint-{step}").mkdir()
            save_model(model, checkpoint / "model.safetensors")
            torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    return {
        name: optimizer.state[p]["exp_avg"]
        for name, p in model.named_parameters(remove_duplicate=False)
        if p in optimizer.state
    }


def named_share(cli, path, right):
    """Of the first moments. Each that has a name must have that parameter's values."""
    rows = [row for row in cli.dump("norm", path, "-p", "inf")["tensors"] if row["name"].endswith(".exp_avg")]
    named = {
        row["name"].removesuffix(".exp_avg"): row["norms"]["inf"]
        for row in rows
        if not row["name"].startswith("state.")
    }
    assert named == {name: right[name].abs().max().item() for name in named}
    return len(named) / len(rows)


def test_one_checkpoint_of_a_known_family_is_enough(cli, tmp_path):
    right = train(model_of("llama", num_key_value_heads=2), tmp_path, [2])
    assert named_share(cli, tmp_path / "checkpoint-2/optimizer.pt", right) == 1


@pytest.mark.parametrize("saves", [[5], [5, 10]])
def test_gemma_as_older_transformers_register_it(cli, tmp_path, saves):
    model = model_of("gemma2", num_key_value_heads=2, head_dim=16, tie_word_embeddings=False)
    for block in model.model.layers:
        norm = block.post_attention_layernorm
        del block.post_attention_layernorm
        block.post_attention_layernorm = norm
    right = train(model, tmp_path, saves)
    assert named_share(cli, tmp_path / f"checkpoint-{saves[-1]}/optimizer.pt", right) > 0.7


def test_another_checkpoint_settles_an_unknown_order(cli, tmp_path):
    right = train(model_of("opt", ffn_dim=48, word_embed_proj_dim=32), tmp_path, [5, 10])
    path = tmp_path / "checkpoint-10/optimizer.pt"
    with_both = named_share(cli, path, right)
    (tmp_path / "checkpoint-5/optimizer.pt").unlink()
    assert 0 < named_share(cli, path, right) < 0.4 < with_both


@pytest.mark.parametrize("saves", [[5], [5, 10]])
def test_frozen_blocks_and_groups_by_depth_get_no_wrong_name(cli, tmp_path, saves):
    model = model_of("llama", num_key_value_heads=2)
    groups = [{"params": list(block.parameters())} for block in model.model.layers[::-1]]
    right = train(model, tmp_path, saves, groups)
    share = named_share(cli, tmp_path / f"checkpoint-{saves[-1]}/optimizer.pt", right)
    assert share == 0 if len(saves) == 1 else share > 0.7


@pytest.mark.parametrize("has_names", [True, False])
def test_a_plain_loop_s_checkpoint(cli, tmp_path, has_names):
    if has_names and torch.__version__ < "2.6":
        pytest.skip("this torch's optimizers take no names")
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.named_parameters() if has_names else model.parameters())
    model(torch.randn(8, 4)).tanh().sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    if not has_names:
        torch.save(model.state_dict(), tmp_path / "model.pt")
    right = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}
    assert named_share(cli, tmp_path / "optimizer.pt", right) == 1


def test_parameters_that_were_handed_over_in_another_order(cli, tmp_path):
    model = model_of("llama", num_key_value_heads=2)
    blocks = [{"params": [p for block in model.model.layers[::-1] for p in block.parameters()]}]
    right = train(model, tmp_path, [5, 10], blocks)
    assert named_share(cli, tmp_path / "checkpoint-10/optimizer.pt", right) > 0.7
