"""Every public name explains its arguments or fields, and has an example that runs."""

import ast
import dataclasses
import doctest
import inspect
import re
import sys
from itertools import pairwise

import pytest

import hydra_optim
from hydra_optim.config import schema
from hydra_optim.integrations import lightning, transformers

PUBLIC = [(m, name) for m in (hydra_optim, lightning, transformers) for name in m.__all__]
FUNCTIONS = [name for name in hydra_optim.__all__ if inspect.isfunction(getattr(hydra_optim, name))]
CONFIG_CLASSES = [thing for thing in vars(schema).values() if dataclasses.is_dataclass(thing)]


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_the_example_runs(module, name):
    if module is transformers:
        pytest.importorskip("deepspeed")  # the Trainer would, and it prints a line
    thing = getattr(module, name)
    namespace = dict(vars(sys.modules[thing.__module__]))
    example = doctest.DocTestParser().get_doctest(thing.__doc__, namespace, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


@pytest.mark.parametrize("name", [*FUNCTIONS, "Lookahead", "Monitor"])
def test_the_listed_arguments_are_those_of_the_signature(name):
    thing = getattr(hydra_optim, name)
    section = inspect.getdoc(thing).partition("\nArgs:\n")[2].partition("\n\n")[0]
    listed = re.findall(r"^ {4}\**(\w+): ", section, re.MULTILINE)
    assert sorted(listed) == sorted(inspect.signature(thing).parameters)


@pytest.mark.parametrize("cls", CONFIG_CLASSES)
def test_each_config_key_has_a_docstring(cls):
    [definition] = ast.parse(inspect.getsource(cls)).body
    explained = [
        line.target.id
        for line, below in pairwise(definition.body)
        if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr)
    ]
    assert explained == [field.name for field in dataclasses.fields(cls)]
