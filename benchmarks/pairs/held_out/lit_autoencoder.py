"""Train a sparse autoencoder on synthetic features with Lightning."""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(L.LightningModule):
    def __init__(self, adam_eps, penalty_from):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(40, 96), nn.SiLU(), nn.Linear(96, 24), nn.Softplus())
        self.decoder = nn.Sequential(nn.Linear(24, 96), nn.SiLU(), nn.Linear(96, 40))

    def forward(self, x):
        code = self.encoder(x)
        return self.decoder(code), code

    def training_step(self, batch, batch_idx):
        (x,) = batch
        reconstruction, code = self(x)
        loss = nn.functional.mse_loss(reconstruction, x)
        if self.current_epoch >= self.hparams.penalty_from:
            loss = loss + 0.01 * code.mean()
        return loss

    def validation_step(self, batch, batch_idx):
        (x,) = batch
        self.log("val_mse", nn.functional.mse_loss(self(x)[0], x))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=3e-3, eps=self.hparams.adam_eps)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--adam-eps", type=float, default=1e-8)
    parser.add_argument("--penalty-from", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    L.seed_everything(13)

    features = (torch.randn(384, 12) - 0.5).relu() @ torch.randn(12, 40) + 0.1 * torch.randn(384, 40)
    train = DataLoader(TensorDataset(features[:320]), batch_size=64 // args.accumulate)
    val = DataLoader(TensorDataset(features[320:]), batch_size=64)
    model = Autoencoder(args.adam_eps, args.penalty_from)
    if args.compile:
        model.encoder = torch.compile(model.encoder)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        accumulate_grad_batches=args.accumulate,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, train, val)
    print(f"validation mse {trainer.callback_metrics['val_mse']:.6f}")
