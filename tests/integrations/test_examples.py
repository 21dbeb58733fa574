"""The manual's pages on trainers and apps, run as they are written."""

import runpy
import shlex
import sys

import hydra
import pytest
import torch

import hydra_optim
from tests.integrations.examples import blocks, run, shared_setup

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


@torch.no_grad()
def loss(model, dataset):
    rows = torch.stack([example["input_ids"] for example in dataset]).to(model.device)
    return model(input_ids=rows, labels=rows).loss.item()


@pytest.mark.parametrize(
    "heading",
    [
        "Your own loop",
        "Lightning without the adapter",
        "Hugging Face Trainer without the adapter",
        "accelerate",
    ],
)
def test_the_example_trains(heading):
    names = shared_setup()
    model, dataset = names["model"], names["dataset"]
    before = loss(model, dataset)
    for block in blocks(heading):
        run(block, names)
    assert loss(model, dataset) < before - 0.02


def test_the_lightning_adapters_example_learns_to_double():
    torch.manual_seed(0)
    [block] = blocks("Lightning")
    net = run(block, {"__name__": "example"})["module"].net
    assert [net.weight.item(), net.bias.item()] == pytest.approx([2, 0], abs=0.1)


def test_the_hugging_face_adapters_example_trains():
    torch.manual_seed(0)
    setup, training = blocks("The Hugging Face Trainer")
    names = run(setup, {})
    before = loss(names["model"], names["dataset"])
    run(training, names)
    assert loss(names["model"], names["dataset"]) < before - 0.02


@pytest.mark.slow
def test_the_search_example_uses_what_it_tries():
    page = blocks("The Hugging Face Trainer") + blocks("Hyperparameter search")
    trainer = run("".join(page), {})["trainer"]
    tried = trainer.state.trial_params
    assert trainer.lr_scheduler.base_lrs[0] == tried["lr"]
    assert trainer.optimizer.optimizer.k == tried["k"]


@pytest.mark.parametrize(
    ("heading", "node"), [("Your own Hydra app", "cfg"), ("Under a key", "cfg.training")]
)
def test_another_hydra_app_gets_the_presets(heading, node, tmp_path, monkeypatch, capsys):
    [app], [config] = blocks("Your own Hydra app"), blocks(heading, "yaml")
    (tmp_path / "app.py").write_text(app.replace("(model, cfg)", f"(model, {node})"))
    (tmp_path / "config.yaml").write_text(config)
    [command] = blocks(heading, "sh")
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", shlex.split(command.replace("\\\n", ""))[1:] + quiet)
    runpy.run_path(str(tmp_path / "app.py"), run_name="__main__")
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "['bias'] 0.5 0.0",
        "['weight'] 0.5 0.1",
    ]


def test_two_sections_of_one_app_are_independent(tmp_path):
    [config] = blocks("Two optimizers", "yaml")
    (tmp_path / "config.yaml").write_text(config)
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        cfg = hydra.compose("config", ["optimizer@gen.optimizer=sgd"])
    gen, disc = (hydra_optim.build_optimizer(torch.nn.Linear(1, 1), cfg[key]) for key in cfg)
    assert (type(disc), disc.defaults["lr"]) == (torch.optim.Adam, 4e-4)
    assert gen.param_groups[0]["lr"] == 0.1 and "average_step" in gen.param_groups[0]


TEMPLATE = {
    "configs/train.yaml": """
defaults: [_self_, {model: mnist}, {trainer: default}]
hydra: {searchpath: [pkg://hydra_optim.conf]}
""",
    "configs/trainer/default.yaml": """
{_target_: lightning.Trainer, max_epochs: 1, accelerator: cpu, default_root_dir: logs}
""",
    "src/models.py": """
import lightning as L
from hydra_optim.integrations.lightning import OptimMixin

class Module(OptimMixin, L.LightningModule):
    def __init__(self, net, cfg):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="net")
        self.net = net
        self.use_optim(cfg, self.net)

    def training_step(self, batch):
        return self.net(batch).sum()
""",
    "src/train.py": """
import hydra, torch

@hydra.main(version_base="1.3", config_path="../configs", config_name="train.yaml")
def main(cfg):
    model = hydra.utils.instantiate(cfg.model)
    torch.nn.init.ones_(model.net.weight), torch.nn.init.ones_(model.net.bias)
    trainer = hydra.utils.instantiate(cfg.trainer)
    trainer.fit(model, torch.utils.data.DataLoader([torch.ones(3)]))
    trainer.save_checkpoint("last.ckpt")

main()
""",
}


def test_the_layout_of_lightning_hydra_template(tmp_path, monkeypatch):
    [model], [command] = blocks("Through instantiate", "yaml"), blocks("Through instantiate", "sh")
    for name, text in (TEMPLATE | {"configs/model/mnist.yaml": model}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    more = ["model.cfg.optimizer.weight_decay=0.1", "++model.cfg.optimizer.nesterov=false"]
    more += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", shlex.split(command)[1:] + more)
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path(str(tmp_path / "src/train.py"), run_name="__main__")
    weights = torch.load("last.ckpt", weights_only=True)["state_dict"]
    # 1 - lr * (gradient + decay), and a bias does not decay.
    assert weights["net.weight"].flatten().tolist() == pytest.approx([0.45] * 3)
    assert weights["net.bias"].tolist() == pytest.approx([0.5])
