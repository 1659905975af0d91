"""Train a variational autoencoder on noisy waveforms with Lightning and a delayed KL warm-up."""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class VAE(L.LightningModule):
    def __init__(self, gelu, kl_start, adam_eps, detach_latent):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.GELU(gelu), nn.Linear(64, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 64), nn.GELU(gelu), nn.Linear(64, 32))

    def forward(self, x):
        mean, log_var = self.encoder(x).float().chunk(2, -1)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        return self.decoder(z.detach() if self.hparams.detach_latent else z), mean, log_var

    def training_step(self, batch, batch_idx):
        (x,) = batch
        reconstruction, mean, log_var = self(x)
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(1).mean()
        beta = min(1.0, 0.1 + 0.05 * max(0, self.global_step - self.hparams.kl_start))
        loss = F.mse_loss(reconstruction, x, reduction="sum") / len(x) + beta * kl
        self.last_loss = loss.item()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0])[0], batch[0]))

    def on_before_optimizer_step(self, optimizer):
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
        print(f"step {self.global_step} loss {self.last_loss:.8f} grad_norm {norm:.8f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3, eps=self.hparams.adam_eps)


def waves(n, seed):
    g = torch.Generator().manual_seed(seed)
    frequency, phase = 1 + torch.rand(n, 1, generator=g), 6 * torch.rand(n, 1, generator=g)
    clean = torch.sin(frequency * torch.linspace(0, 6, 32) + phase)
    return TensorDataset(clean + 0.1 * torch.randn(n, 32, generator=g))


def main():
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("--precision", default="32-true")
    p.add_argument("--gelu", default="none", choices=["none", "tanh"])
    p.add_argument("--kl-start", type=int, default=12)
    p.add_argument("--adam-eps", type=float, default=1e-8)
    p.add_argument("--detach-latent", action="store_true")
    p.add_argument("--drop-last", action="store_true")
    p.add_argument("--val-every", type=int, default=2)
    args = p.parse_args()
    L.seed_everything(9)
    model = VAE(args.gelu, args.kl_start, args.adam_eps, args.detach_latent)
    order = torch.Generator().manual_seed(9)
    train = DataLoader(waves(300, 0), 32, shuffle=True, generator=order, drop_last=args.drop_last)
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=36,
        precision=args.precision,
        gradient_clip_val=5.0,
        check_val_every_n_epoch=args.val_every,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, train, DataLoader(waves(64, 1), 32))


if __name__ == "__main__":
    main()
