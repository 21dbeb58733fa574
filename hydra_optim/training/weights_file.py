"""Reads a weights file or a checkpoint, without running it, and finds a model's weights in it."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from timm.models import clean_state_dict
from torch import Tensor

from hydra_optim.config.errors import ConfigError, first_line, some, warn
from hydra_optim.selection.model.wrappers import without_wrappers
from hydra_optim.training.runs.checksums import is_intact

_ZIP = b"PK\x03\x04"
_NOT_WEIGHTS = {
    rb"\Z": "is empty. Save or copy it again.",
    rb"version https://\S*git-lfs|version https://hawser": (
        "is a Git LFS pointer, not the weights themselves. Run `git lfs pull` in its repository."
    ),
    rb"\S*/annex/objects/": "is a git-annex pointer. Run `git annex get` in its repository.",
    rb"outs:\s+- ": "is a DVC pointer. Run `dvc pull`, and give the file that it fetches.",
    rb"(?i)\s*<(!doctype|html|head|\?xml)": (
        "is a web page, as a failed download leaves. Download the file itself."
    ),
    rb"\0{64}": "starts with zeros, as an unfinished copy does. Copy it again.",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|(?s:.{257})ustar": (
        "is a compressed file or an archive. Unpack it, and give the weights file inside."
    ),
    rb"\x89HDF|GGUF|\x93NUMPY|\x08[\x01-\x0f]\x12[\x01-\x20]\w": (
        "is in the format of another library, such as ONNX, Keras, GGUF or NumPy. Give a "
        "state_dict that torch.save or safetensors wrote."
    ),
    rb"[\t\r\n -~]+\Z": "is a text file. Give a file that torch.save or safetensors wrote.",
}
# What checkpoints note beside the weights: a best score, the arguments, a path, a config.
_NOTES = re.compile(
    r"(numpy|pathlib|omegaconf|datetime|typing|types)\..*|collections\.defaultdict"
    r"|builtins\.(dict|list|tuple|int|float|str|bool|object|range|slice|frozenset)"
)
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
_TIMMS_ORDER = ("state_dict_ema", "model_ema", "state_dict", "model")
_DEEPEST = 4


class Weights(NamedTuple):
    place: str
    """The keys and the prefix under which the file has them; empty if they are all of it."""
    tensors: dict[str, Any]


class _Unread:
    """Takes the place of a note's class, so that none of that class's code is run."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_file(file: Path, origin: str, ours: bool) -> Any:
    """Whatever the file holds. Its content tells its format, since names often mislead."""
    try:
        with file.open("rb") as opened:
            start = opened.read(512)
        if fault := _fault(file, start, ours):
            raise ConfigError(f"{origin}: {file} {fault}")
        if start[8:9] == b"{" and not start.startswith(_ZIP):
            return safetensors.torch.load_file(file)
        classes = _classes_in(file) if start.startswith(_ZIP) else []
        if unknown := [name for name in classes if not _NOTES.fullmatch(name)]:
            raise pickle.UnpicklingError(*unknown)
        # torch fills in items only for a real dict.
        unread = [(_new_dict if "defaultdict" in name else _Unread, name) for name in classes]
        with torch.serialization.safe_globals([argparse.Namespace, *unread]), file.open("rb") as f:
            return torch.load(f, map_location="cpu", weights_only=True)
    except ConfigError:
        raise
    except pickle.UnpicklingError as error:
        names = [name for name in error.args if re.fullmatch(r"[\w.]+", name)]
        raise ConfigError(
            f"{origin}: cannot read weights from {file} (it is not made of tensors and plain data "
            f"alone{f', but has {some(names)}' if names else ''}). If you trust it, load it in "
            "Python, and save the model's state_dict() by itself."
        ) from error
    except Exception as error:  # each reader has its own
        fix = "" if isinstance(error, PermissionError) else " It may be truncated or damaged."
        raise ConfigError(
            f"{origin}: cannot read weights from {file} ({first_line(error)}).{fix}"
        ) from error


def _new_dict(*args: object) -> dict[Any, Any]:
    return {}


def _classes_in(file: Path) -> list[str]:
    found = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    return sorted(set(found) - {"argparse.Namespace"})


def _fault(file: Path, start: bytes, ours: bool) -> str | None:
    if not start.startswith(_ZIP):
        is_damaged = ours and file.suffix == ".pt"
        for pattern, fault in _NOT_WEIGHTS.items():
            if re.match(pattern, start):
                return fault
    else:
        if zipfile.is_zipfile(file) and not ours:
            with zipfile.ZipFile(file) as archive:
                entries = {name.rpartition("/")[2] for name in archive.namelist()}
            if "constants.pkl" in entries:
                return "is a TorchScript program. Save torch.jit.load(file).state_dict() instead."
            if "data.pkl" not in entries:
                listed = some(sorted(filter(None, entries)))
                return f"is an archive of {listed}. Give a file that torch.save wrote."
        is_damaged = not is_intact(file)
    return "is truncated or damaged. Copy it again." if is_damaged else None


def find_weights(content: Any, own: Mapping[str, Any], origin: str) -> Weights:
    """The part of a file's `content` that is most like the state dict `own`, under its names.

    People choose their own keys and wrappers, so the weights are known by their names and shapes.
    """
    plain = {without_wrappers(name): name for name in own}
    found = [
        Weights(f"{path}.{prefix}".strip("."), {plain.get(k, k): v for k, v in tensors.items()})
        for path, node in _tensor_dicts(content)
        for prefix, tensors in _readings(node, plain)
    ]
    if not found:
        has_keys = isinstance(content, Mapping) and content
        keys = f" Its keys are {some(map(str, content), 6)}." if has_keys else ""
        raise ConfigError(
            f"{origin} holds no named tensors.{keys} Give a file with a model's state_dict()."
        )

    def likeness(weights: Weights) -> tuple[int, int]:
        shared = own.keys() & weights.tensors.keys()
        fitting = sum(_shape(own[name]) == _shape(weights.tensors[name]) for name in shared)
        return len(shared) + fitting, -len(weights.tensors) if shared else len(weights.tensors)

    most = max(map(likeness, found))
    best, *rest = sorted((each for each in found if likeness(each) == most), key=_preference)
    if any(isinstance(value, _Unread) for value in best.tensors.values()):
        raise ConfigError(f"{origin} has weights that are not tensors. Save them as tensors.")
    rivals = [w.place for w in rest if _preference(w) == _preference(best) and not _same(w, best)]
    if rivals and most[0]:
        warn(
            f"{origin} has weights for this model under {best.place} and under "
            f"{some(dict.fromkeys(rivals))}. "
            "The first are used. To use others, save them to a file of their own."
        )
    return best


def _tensor_dicts(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, Mapping):
        named = {key: value for key, value in node.items() if isinstance(key, str)}
        if any(isinstance(value, Tensor) for value in named.values()):
            yield ".".join(path), named
        children = {} if "param_groups" in node else node  # an optimizer's state
    else:
        children = dict(enumerate(node)) if isinstance(node, list | tuple) else {}
    for key, child in children.items() if len(path) < _DEEPEST else ():
        yield from _tensor_dicts(child, (*path, str(key)))


def _readings(node: dict[str, Any], own: Mapping[str, str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """As it is, and as each module inside it that has some of our names, such as `model.`."""
    node = {without_wrappers(name): value for name, value in node.items()}
    yield "", node
    yield "", clean_state_dict(node)
    prefixes = (
        name[: dot.end()]
        for name in node
        for dot in re.finditer(r"\.", name)
        if name[dot.end() :] in own
    )
    for prefix in dict.fromkeys(prefixes):
        # Another block of a longer model may have our names too, but it is not our model.
        if not re.search(r"(^|\.)\d+\.", prefix):
            yield (
                prefix,
                {k.removeprefix(prefix): v for k, v in node.items() if k.startswith(prefix)},
            )


def _preference(weights: Weights) -> tuple[bool, int]:
    """An average of the weights comes first, as it does in timm."""
    key = weights.place.partition(".")[0]
    rank = _TIMMS_ORDER.index(key) if key in _TIMMS_ORDER else len(_TIMMS_ORDER)
    return not _AVERAGE.search(weights.place), rank


def _same(first: Weights, second: Weights) -> bool:
    return all(
        isinstance(other := second.tensors.get(name), Tensor) and torch.equal(tensor, other)
        for name, tensor in first.tensors.items()
        if isinstance(tensor, Tensor)
    )


def _shape(value: object) -> object:
    return getattr(value, "shape", None)
