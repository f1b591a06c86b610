"""Fits one model with Lightning on Gloo and on the backend. Each rank of torchrun runs it."""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

import towercore as tc


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = torch.nn.GRU(3, 3, batch_first=True), torch.nn.BatchNorm1d(5)

    def training_step(self, x, index):
        loss = (self.norm(self.rnn(x)[0]) - x).square().mean()
        self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=len(x))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(backend, convert):
    torch.manual_seed(0)
    model, data = convert(Model()), torch.utils.data.DataLoader(torch.randn(32, 5, 3), 4)
    dist.init_process_group(
        backend, store=dist.PrefixStore(backend, STORE), rank=RANK, world_size=2
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    strategy = DDPStrategy(process_group_backend=backend)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet
    )
    trainer.fit(model, data)
    assert dist.get_backend() == backend
    dist.destroy_process_group()
    return trainer.callback_metrics["loss_epoch"], model.state_dict()


RANK, STORE = int(os.environ["RANK"]), dist.FileStore("store", 2)
torch.testing.assert_close(fit("towercore", tc.torch.convert), fit("gloo", lambda model: model))
print(f"rank {RANK} passed", flush=True)
