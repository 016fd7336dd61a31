"""Lightning's Trainer, with loaders as they are."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DistributedSampler

import shmloader as sl
from shmloader.torch import TorchLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:.*fork")
IDS = np.arange(22)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch, _):
        self.trained.append((self.current_epoch, batch.tolist()))
        return (self.weight - batch).square().mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.validated += batch.tolist()

    def predict_step(self, batch, _):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **options)


def loader_of(kind):
    options = {"batch_size": 5, "num_workers": 1, "start_method": "fork", "shuffle": True}
    if kind == "sampler":
        source = sl.from_sequence(IDS, sampler=DistributedSampler(IDS, num_replicas=1, rank=0))
        return TorchLoader(source, **options | {"shuffle": False})
    if kind == "cut":
        options["batches_per_epoch"] = 5
    return TorchLoader(IDS if kind == "arrays" else lambda: range(22), **options)


def fit(kind, checkpoint=None, validate=False, **options):
    model = Recorder()
    with loader_of(kind) as train, TorchLoader(lambda: range(13), batch_size=3, num_workers=0) as val:
        trainer(**options).fit(model, train, val if validate else None, ckpt_path=checkpoint)
    return model


def by_hand(kind, steps=None):
    batches = []
    with loader_of(kind) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            batches += [(epoch, batch.tolist()) for batch in loader][:steps]
    return batches


@pytest.mark.parametrize("kind", ["arrays", "sampler", "generator", "cut"])
def test_fit_sees_what_a_plain_loop_would_and_resumes_from_an_epochs_end(kind, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(kind, validate=True, callbacks=[saver])
    assert whole.trained == by_hand(kind)
    assert whole.trained[0][1] != whole.trained[5][1]
    assert whole.validated == list(range(13)) * 3
    resumed = fit(kind, tmp_path / "epoch=0.ckpt", validate=True, enable_checkpointing=False)
    if kind in ("arrays", "sampler"):
        assert (resumed.trained, resumed.weight) == (whole.trained[5:], whole.weight)
    else:  # Lightning loads no position here, and the order differs
        assert len(resumed.trained) == 10
        assert {i for _, batch in resumed.trained[:5] for i in batch} == set(range(22))


class Position(lightning.Callback):
    def __init__(self, loader):
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict


@pytest.mark.parametrize("kind", ["generator", "cut"])
def test_a_callback_makes_resuming_from_an_epochs_end_exact_for_any_source(kind, tmp_path):
    whole, resumed = Recorder(), Recorder()
    for model, checkpoint in ((whole, None), (resumed, tmp_path / "epoch=0.ckpt")):
        with loader_of(kind) as loader:
            callbacks = [Position(loader), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
            trainer(callbacks=callbacks).fit(model, loader, ckpt_path=checkpoint)
    assert (resumed.trained, resumed.weight) == (whole.trained[5:], whole.weight)


@pytest.mark.parametrize("kind", ["arrays", "sampler", "cut"])
def test_it_resumes_from_any_step(kind, tmp_path):
    whole = fit(kind, callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)])
    for step in (7, 9, 10):
        resumed = fit(kind, tmp_path / f"step={step}.ckpt", enable_checkpointing=False)
        assert resumed.trained == whole.trained[step:]
        assert resumed.weight == whole.weight


def test_without_a_length_lightning_loses_the_batch_that_it_held_in_mid_epoch(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
    whole = fit("generator", callbacks=[saver])
    assert fit("generator", tmp_path / "step=7.ckpt", enable_checkpointing=False).trained == whole.trained[8:]


@pytest.mark.parametrize("kind", ["arrays", "sampler"])
def test_epochs_that_lightning_cuts_short_resume_too(kind, tmp_path):
    whole = fit(kind, limit_train_batches=2, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    assert whole.trained == by_hand(kind, steps=2)
    resumed = fit(kind, tmp_path / "epoch=0.ckpt", limit_train_batches=2, enable_checkpointing=False)
    assert resumed.trained == whole.trained[2:]


def test_validation_in_mid_epoch_and_predict():
    assert (
        fit("arrays", validate=True, val_check_interval=2, enable_checkpointing=False).validated
        == list(range(13)) * 6
    )
    with TorchLoader(IDS, batch_size=5, num_workers=1) as loader:
        batches = trainer(enable_checkpointing=False).predict(Recorder(), loader)
    assert torch.cat(batches).tolist() == IDS.tolist()
