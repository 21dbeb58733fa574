"""Finds the private names in our source that belong to someone else."""

import ast
import functools
import importlib
import inspect
import re

from tests.helpers import ROOT
from tests.source_files import imported_by, parsed

# These look private, and are not.
PUBLIC = {
    *("_replace", "_asdict", "_fields", "_make"),  # a named tuple's
    "_target_",  # a key of Hydra's configs
    "_name",  # a key of fairseq's configs
    "__macosx",  # a folder in zip files
}
LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr"}
IMPORTERS = {"import_module", "resolve_name", "optional"}
TEXT_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix"}


def is_private(name):
    return bool(re.fullmatch(r"_+[a-zA-Z]\w*", name)) and not name.endswith("__")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def arguments_of(tree, functions):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in functions:
            yield from node.args


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if is_self(node.value) else []


def private_paths(path):
    """What the file imports from a private module, or under a private name."""
    texts = filter(is_text, arguments_of(parsed(path), IMPORTERS))
    names = {*imported_by(path), *(text.value.replace(":", ".") for text in texts)}
    foreign = (name for name in names if name.split(".")[0] not in ("hydra_optim", "__future__"))
    return {name for name in foreign if any(map(is_private, name.split(".")))}


def private_words(tree):
    """Attributes, and strings: one in a table may reach `getattr` or `vars` from anywhere."""
    looked_up = set(arguments_of(tree, LOOK_UPS))
    fragments = set(arguments_of(tree, TEXT_METHODS))
    fragments.update(*(node.values for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)))
    words = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
        elif is_text(node) and node not in fragments:
            is_config_key = node.value.endswith("_") and node not in looked_up  # as `_convert_`
            words.update([] if is_config_key else [node.value])
    return set(filter(is_private, words)) - PUBLIC


@functools.cache
def names_in(cls):
    try:
        source = inspect.getsource(cls)
    except (OSError, TypeError):  # written in C
        source = ""
    return {*vars(cls), *re.findall(r"\bself\.(_\w+)", source)}


def overrides(path, root=ROOT):
    """The private names that the file's classes define, and that a base of someone else's has."""
    classes = [node for node in parsed(path).body if isinstance(node, ast.ClassDef) and node.bases]
    if not classes:
        return set()
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:  # an extra that is not installed
        return set()
    found = set()
    for node in classes:
        if own := set(filter(is_private, defined_in(node))):
            for base in inspect.getmro(getattr(module, node.name)):
                if base.__module__.split(".")[0] != name.split(".")[0]:
                    found |= own & names_in(base)
    return found


def unlisted(path, ours, rows, root=ROOT):
    """The file's private names that are neither in `ours` nor in the table's `rows`."""
    listed = [row.replace(":", ".") + "." for row in rows]
    words = (private_words(parsed(path)) - ours) | overrides(path, root)
    return sorted(
        {word for word in words if not any(f".{word}." in row for row in listed)}
        | {name for name in private_paths(path) if not any(f"{name}." in row for row in listed)}
    )


def mentioned_in(path):
    """Every word that could be the last part of a row."""
    tree = parsed(path)
    yield from defined_in(tree)
    yield from (name.split(".")[-1] for name in (*imported_by(path), *private_paths(path)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif is_text(node):
            yield node.value.rpartition(":")[2]
