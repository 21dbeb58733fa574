"""The manual's examples run, and it leaves nothing out."""

import dataclasses
import re
import shlex

import pytest
import timm
import yaml

import hydra_optim
from hydra_optim.config import schema
from hydra_optim.config.validation import read_config
from hydra_optim.training.app import main
from tests.helpers import ADAMW, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
# The pages on data and on other trainers need files and extras, and run with those tests.
LIBRARY_PAGES = ["README.md"] + [
    f"docs/{name}.md"
    for name in (
        "rules",
        "selectors",
        "optimizers",
        "precision",
        "backends",
        "muon",
        "schedules",
        "recipes",
        "transfer",
        "migrating",
        "architecture",
    )
]


def blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def mentioned(name):
    return re.search(rf"`[^`\n]*(?<!\w){re.escape(name)}(?!\w)[^`\n]*`", MANUAL)


@pytest.mark.parametrize("page", LIBRARY_PAGES)
def test_examples_run_and_print_what_the_page_shows(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, previous = {}, None
    for language, code in blocks(page):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            cfg = yaml.safe_load(code)
            assert cfg.keys() <= vars(hydra_optim.OptimConfig(0)).keys()
            read_config({"optimizer": ADAMW, **cfg})
        elif language == "text" and previous == "python":
            assert code in capsys.readouterr().out
        for command in re.findall(r"^python train\.py (?!-m)([^#\n]*)", code, re.MULTILINE):
            main([*shlex.split(command), "explain=logit_scale", f"hydra.run.dir={tmp_path}"])
            assert "logit_scale" in capsys.readouterr().out
        previous = language


def test_the_readmes_first_screen_is_true(capsys, tmp_path):
    (_, shell), (_, table), _, (_, rules) = blocks("README.md")[:4]
    model = timm.create_model("test_convnext")
    preset = hydra_optim.compose("group=vision_lowlr")
    written = hydra_optim.resolve(model, {"optimizer": preset.optimizer, **yaml.safe_load(rules)})
    assert written.diff(hydra_optim.resolve(model, preset)) == []
    arguments = shlex.split(shell.partition("train.py")[2])
    main([*arguments, "dry_run=true", f"hydra.run.dir={tmp_path}"])
    assert table in capsys.readouterr().out


def test_every_key_preset_and_public_name_is_documented():
    classes = filter(dataclasses.is_dataclass, vars(schema).values())
    names = {field.name for cls in classes for field in dataclasses.fields(cls)}
    names |= set(hydra_optim.__all__)
    for path in (ROOT / "conf").rglob("*.yaml"):
        folder = path.relative_to(ROOT / "conf").parts[0]
        if folder not in ("hydra", "optim_base.yaml"):
            names.add(path.stem if folder != "config.yaml" else "trainer")
        if folder in ("model", "data", "config.yaml"):
            content = yaml.safe_load(path.read_text())
            content = {k: v for k, v in content.items() if k not in ("defaults", "hydra")}
            names |= {*content, *(k for v in content.values() if isinstance(v, dict) for k in v)}
    assert [name for name in sorted(names) if not mentioned(name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs
