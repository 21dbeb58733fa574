"""Runs Hydra so that errors come back as exceptions, and a mistake leaves no folder behind."""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from yaml import YAMLError

from hydra_optim import private_api
from hydra_optim.config.hydra_versions import run_app
from hydra_optim.config.overrides import explain_composition_error


def launch(job: Callable[[DictConfig], object], arguments: list[str]) -> None:
    private_api.check("job_errors")  # in a callback, Hydra would turn the error into a warning
    own_arguments, outer_job, failure = sys.argv, HydraConfig.instance().cfg, None
    sys.argv = [sys.argv[0], *arguments]  # Hydra takes them from nowhere else
    LaunchHooks.new_folders = []
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # or Hydra prints errors itself, and exits
            run_app(job, "pkg://hydra_optim.conf", "config")
    except (HydraException, YAMLError) as error:
        raise explain_composition_error(error) from error
    except _JobFailed as carrier:
        failure = carrier.args[0]
    finally:
        sys.argv = own_arguments
        HydraConfig.instance().cfg = outer_job  # or later paths start where this launch did
        _remove_if_unused(LaunchHooks.new_folders)
    if failure:
        raise failure


class LaunchHooks(Callback):
    """Users' configs name this class by its path, so it must stay in this module."""

    new_folders: ClassVar[list[Path]]
    """What Hydra is about to create, innermost first."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        LaunchHooks.new_folders = _missing(config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        LaunchHooks.new_folders = _missing(config.hydra.sweep.dir)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        outcome: JobReturn = kwargs["job_return"]
        if outcome.status == JobStatus.FAILED:
            raise _JobFailed(outcome._return_value)  # the public property prints a line of its own


class _JobFailed(BaseException):
    """Carries a job's error past Hydra, which turns a callback's `Exception` into a warning."""


def _missing(folder: object) -> list[Path]:
    path = Path(str(folder)).resolve()
    return [each for each in (path, *path.parents) if not each.exists()]


def _remove_if_unused(folders: list[Path]) -> None:
    if folders and all(p.is_dir() or p.name == "multirun.yaml" for p in folders[0].rglob("*")):
        with suppress(OSError):  # a parent may by now hold someone else's run
            shutil.rmtree(folders[0])
            for parent in folders[1:]:
                parent.rmdir()
