"""The source of a function, where it can be found and is still the code that runs."""

import ast
import dis
import functools
import inspect
import tokenize
import types
from itertools import pairwise
from typing import Any

from torch import nn

from hydra_optim.selection.flow.values import Scope

Definition = ast.FunctionDef | ast.Lambda


def is_torchs(function: Any) -> bool:
    """torch's layers are known by what they hold. Only its transformers hold stacks to follow."""
    module_name = getattr(function, "__module__", None) or ""
    is_models = module_name == "torch.nn.modules.transformer" or module_name.startswith("torch.fx.")
    return module_name.startswith("torch.") and not is_models


def source_of(function: Any) -> tuple[Definition, Scope] | None:
    """The function under its decorators, and the variables around it."""
    function = inspect.unwrap(function)
    if type(function) is not types.FunctionType or is_torchs(function):
        return None
    if (tree := _in_file(function.__code__, function.__code__.co_filename)) is None:
        return None
    return tree, Scope(_enclosed(function), function.__globals__)


def encloses_module(function: Any) -> bool:
    """Whether the function closes over a module, as `lambda x: self.fc(x)` does."""
    return type(function) is types.FunctionType and any(
        isinstance(value.__self__ if inspect.ismethod(value) else value, nn.Module)
        for value in _enclosed(function).values()
    )


def _enclosed(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def forget_files() -> None:
    """Each reading looks at the files as they are now, whatever was read before."""
    _in_file.cache_clear()


@functools.cache
def _in_file(code: types.CodeType, filename: str) -> Definition | None:
    """Equal code may come from two files, so the file's name is part of the cache's key."""
    try:
        lines, start = inspect.findsource(code)
    except OSError:  # typed at a prompt
        return None
    return _parsed(code, tuple(lines), start)


@functools.lru_cache(maxsize=1024)
def _parsed(code: types.CodeType, text: tuple[str, ...], start: int) -> Definition | None:
    lines = list(text)
    try:
        found = _lambda(lines, code) if code.co_name == "<lambda>" else _def(lines, start, code)
    except (SyntaxError, tokenize.TokenError):  # the file has been edited
        return None
    return found if found and _is_current(found, lines, code) else None


def _def(lines: list[str], start: int, code: types.CodeType) -> ast.FunctionDef | None:
    # Indented under an `if`, since a method's strings may reach further left than its `def`.
    block = "".join(f" {line}" for line in inspect.getblock(lines[start:]))
    tree = ast.parse(f"if 1:\n{block}").body[0]
    assert isinstance(tree, ast.If)
    found = ast.increment_lineno(tree.body[0], start - 1)
    return found if isinstance(found, ast.FunctionDef) and found.name == code.co_name else None


def _lambda(lines: list[str], code: types.CodeType) -> ast.Lambda | None:
    """Of those that start on its line, the innermost one that spans all its instructions."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        if all((node.lineno, node.col_offset) <= start for start, _ in spans)
        and all(end <= (node.end_lineno or 0, node.end_col_offset or 0) for _, end in spans)
    ]
    return found[-1] if found and spans else None


def _is_current(tree: Definition, lines: list[str], code: types.CodeType) -> bool:
    """Files get edited while a program runs. Each `self.name` must still stand where it stood."""
    inexact = {  # pytest rewrites the one, and Python 3.11 misplaces what is in the other
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert | ast.JoinedStr)
        for line in range(node.lineno, (node.end_lineno or 0) + 1)
    }
    for owner, step in pairwise(dis.get_instructions(code)):
        if owner.argval == "self" and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            _, line, _, column = step.positions or dis.Positions()
            if line and column and line not in inexact:
                name = step.argval.rpartition("__")[2]  # a private name is mangled
                if (
                    not "".join(lines[line - 1 : line])
                    .encode()[:column]
                    .endswith(name.encode() or b"__")
                ):
                    return False
    return True
