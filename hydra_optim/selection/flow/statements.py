"""Follows Python statements: through both sides of a branch that only a real run could decide."""

import ast
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra_optim.selection.flow.containers import Containers
from hydra_optim.selection.flow.values import UNKNOWN, Closure, Data, Mutable, Scope, blend, either

Variables = dict[str, Any] | None


class Statements(Containers, ABC):
    def __init__(self) -> None:
        super().__init__()
        self._left_early: list[tuple[list[Variables], list[Variables]]] = []  # break, continue

    @abstractmethod
    def value(self, node: ast.expr, scope: Scope) -> Any: ...

    @abstractmethod
    def progress(self) -> int:
        """A number that grows whenever a layer is met for the first time."""

    def run(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            if scope.variables is None:
                return
            self._statement(node, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value, scope), scope)
            case ast.AugAssign(target, op, value):
                self.assign(target, self.value(ast.BinOp(target, op, value), scope), scope)
            case ast.Expr(
                ast.Call(ast.Attribute(owner, "extend"), [ast.GeneratorExp(item, [loop])])
            ) if not loop.ifs:
                # In `ys.extend(f(ys[-1]) for f in fs)`, each item is in before the next is made.
                append = ast.Expr(ast.Call(ast.Attribute(owner, "append"), [item], []))
                self._statement(ast.For(loop.target, loop.iter, [append], []), scope)
            case ast.Expr(value):
                self.value(value, scope)
            case ast.Return(value):
                scope.returned.append(value and self.value(value, scope))
                scope.last_variables, scope.variables = scope.variables or {}, None
            case ast.Raise():
                scope.variables = None
            case ast.If(test, body, orelse):
                if (truth := self.truth(self.value(test, scope))) is None:
                    self._fork([body, orelse], scope)
                else:
                    self.run(body if truth else orelse, scope)
            case ast.Match(_, cases):
                self._fork([case.body for case in cases], scope)
            case ast.For(target, iterable, body):
                self.loop(target, self.value(iterable, scope), lambda: self.run(body, scope), scope)
            case ast.While(test, body):
                once = [ast.If(test, body, [ast.Break()])]
                self.loop(None, UNKNOWN, lambda: self.run(once, scope), scope)
            case ast.Break() | ast.Continue():
                self._left_early[-1][isinstance(node, ast.Continue)].append(scope.variables)
                scope.variables = None
            case ast.With(_, body):
                self.run(body, scope)
            case ast.Try(body, _, orelse, finalbody):
                self.run([*body, *orelse, *finalbody], scope)
            case ast.FunctionDef(name):
                self.assign(ast.Name(name), Closure(node, scope), scope)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name) if scope.variables is not None:
                scope.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for part, item in zip(targets, self._unpacked(targets, value), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item, scope)
            case ast.Attribute(owner, name):
                if not self.set_attribute(self.value(owner, scope), name, value):
                    self.add_to(owner, value, scope)
            case ast.Subscript(owner, index):
                if type(container := self.value(owner, scope)) is Mutable:
                    self.set_item(container, self.value(index, scope), value)
                else:
                    self.add_to(owner, value, scope)

    def add_to(self, target: ast.expr, value: Any, scope: Scope) -> None:
        """After `x[mask] = y` or `x.add_(y)`, x also holds what went into y."""
        if isinstance(target, ast.Name | ast.Attribute | ast.Subscript):
            old = self.value(target, scope)
            if type(old) is Data:
                self.assign(target, blend((old, value)), scope)

    def _unpacked(self, targets: list[ast.expr], value: Any) -> list[Any]:
        items = self.listed(value)
        star = next((i for i, t in enumerate(targets) if isinstance(t, ast.Starred)), None)
        if items is not None and star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - star - 1)
            items[star:end] = [self.mutable(items[star:end])]
        return items if items and len(items) == len(targets) else [blend([value])] * len(targets)

    def _fork(self, branches: list[list[ast.stmt]], scope: Scope) -> None:
        start, ends = scope.variables or {}, []
        self.forks += 1
        for branch in branches:
            scope.variables = dict(start)
            self.run(branch, scope)
            ends.append(scope.variables)
        self.forks -= 1
        scope.variables = _merged(ends)

    def loop(
        self, target: ast.expr | None, iterable: Any, body: Callable[[], None], scope: Scope
    ) -> None:
        items = self.listed(iterable)
        is_open = items is None
        broken: list[Variables] = []
        self.forks += is_open
        for item in self._while_progressing(iterable) if items is None else items:
            if scope.variables is None:
                break
            if is_open:
                broken.append(dict(scope.variables))  # it may as well have ended here
            continued: list[Variables] = []
            self._left_early.append((broken, continued))
            if target:
                self.assign(target, item, scope)
            body()
            self._left_early.pop()
            scope.variables = _merged([scope.variables, *continued])
        self.forks -= is_open
        scope.variables = _merged([scope.variables, *broken])

    def _while_progressing(self, iterable: Any) -> Iterator[Any]:
        """A loop of unknown length goes on for as long as it leads to new layers."""
        for number in itertools.count():
            before = self.progress()
            yield self.nth(iterable, number)
            if number and self.progress() == before:
                return


def _merged(ends: Sequence[Variables]) -> Variables:
    alive = [variables for variables in ends if variables is not None]
    for other in alive[1:]:
        for name, value in other.items():
            if (mine := alive[0].setdefault(name, value)) is not value:
                alive[0][name] = either(mine, value)
    return alive[0] if alive else None
