"""Every public name says what it takes and raises, and has an example that runs."""

import doctest
import inspect
import re
import sys

import pytest

import hydra_optim
from hydra_optim.integrations import lightning, transformers

PUBLIC = [(m, name) for m in (hydra_optim, lightning, transformers) for name in m.__all__]


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_the_example_runs(module, name):
    if module is transformers:
        pytest.importorskip("deepspeed")  # the Trainer would, and it prints a line
    thing = getattr(module, name)
    namespace = dict(vars(sys.modules[thing.__module__]))
    example = doctest.DocTestParser().get_doctest(thing.__doc__, namespace, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


@pytest.mark.parametrize("name", hydra_optim.__all__)
def test_arguments_and_errors_are_listed(name):
    thing = getattr(hydra_optim, name)
    if inspect.isfunction(thing) or name in ("Lookahead", "Monitor"):
        listed = re.findall(r"^ {4}\*?(\w+): ", inspect.getdoc(thing), re.MULTILINE)
        assert set(inspect.signature(thing).parameters) <= set(listed)
    assert re.search("[Rr]aises", thing.__doc__) or issubclass(thing, Exception)
