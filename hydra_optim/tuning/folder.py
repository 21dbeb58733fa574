"""A search's folder: search.json says which search it is, and trials/ has a file for each run.

Whichever process runs a trial writes its outcome, so a kill loses only the runs in progress.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydra_optim.config.errors import ConfigError, first_line, some
from hydra_optim.config.newer_keys import is_newer_default
from hydra_optim.tuning.addresses import dotted, leaves
from hydra_optim.tuning.axis import Axis
from hydra_optim.tuning.files import locked, replacing
from hydra_optim.tuning.search import Search
from hydra_optim.tuning.space import Space
from hydra_optim.tuning.trial import Trial

FORMAT = 1


@dataclass(frozen=True)
class SearchFolder:
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / "search.json").exists()

    @contextmanager
    def claim(self, search: Search, cfg: Any) -> Iterator[None]:
        """Start `search` here, or give it the trials that it has had here before."""
        self.folder.mkdir(parents=True, exist_ok=True)
        busy = f"Another process is searching in {self.folder}. Wait for it, or use another folder."
        with locked(self.folder / ".search.lock", if_taken=ConfigError(busy)):
            values = {dotted(key): value for key, value in leaves(cfg)}
            config = {key: _stable_text(value) for key, value in values.items()}
            if self.exists:
                defaults = {key for key in values if is_newer_default(key, values[key])}
                earlier = self.load()
                self._refuse_another(earlier, search, config, defaults)
                search.trials = earlier.trials
                search.space = search.space.after(
                    [trial.values for trial in earlier.trials.values() if trial.score is not None]
                )
            elif any(self.folder.glob("trials/*")):
                raise ConfigError(
                    f"{self.folder} has trials but no search.json. Use another folder."
                )
            self._write_header(search, config)
            yield

    def load(self) -> Search:
        with _reading(self.folder / "search.json") as header:
            if header["format"] != FORMAT:
                raise ConfigError(
                    f"{self.folder} holds a search of format {header['format']}, not {FORMAT}. "
                    "Upgrade hydra_optim, or use another folder."
                )
            axes = [Axis.restored(fields) for fields in header["axes"]]
            search = Search(Space(axes), header["mode"])
        numbers = (int(p.stem) for p in self.folder.glob("trials/*.json") if p.stem.isdecimal())
        for number in sorted(numbers):
            search.add(self.trial(number).reconsidered())
        return search

    def trial(self, number: int) -> Trial:
        with _reading(self.folder / f"trials/{number}.json") as stored:
            return Trial(**stored)

    def save(self, trial: Trial) -> None:
        _write(self.folder / f"trials/{trial.number}.json", asdict(trial))

    def discard(self) -> None:
        shutil.rmtree(self.folder / "trials")
        (self.folder / "search.json").unlink()

    def _write_header(self, search: Search, config: dict[str, str]) -> None:
        """The bounds may have changed since it was written."""
        path, axes = self.folder / "search.json", [axis.stored() for axis in search.space.axes]
        header = {"format": FORMAT, "mode": search.mode, "axes": axes, "config": config}
        if self.exists:
            with _reading(path) as stored:
                if stored["axes"] == axes:
                    return
                header = stored | {"axes": axes}
        _write(path, header)

    def _refuse_another(
        self, earlier: Search, search: Search, config: dict[str, str], defaults: set[str]
    ) -> None:
        with _reading(self.folder / "search.json") as header:
            old = header["config"] | {"the mode": earlier.mode, "the keys": _starts(earlier)}
        new = config | {"the mode": search.mode, "the keys": _starts(search)}
        new = {key: value for key, value in new.items() if key in old or key not in defaults}
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        if changes := [f"{key}: {old.get(key)} -> {new.get(key)}" for key in changed]:
            raise ConfigError(
                f"{self.folder} holds another search ({some(changes)}). Use another folder."
            )


def _starts(search: Search) -> dict[str, float]:
    return {axis.key: axis.start for axis in search.space.axes}


def _stable_text(value: object) -> str:
    """The same in every process."""
    return re.sub(r" at 0x\w+", "", repr(value))


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        yield json.loads(path.read_bytes())
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        fix = "Restore it, or use another folder."
        raise ConfigError(f"{path} is damaged ({first_line(error)}). {fix}") from None


def _write(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())
