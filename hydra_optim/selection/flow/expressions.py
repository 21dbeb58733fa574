"""Follows Python expressions and calls. Only arithmetic on constants is really carried out."""

import ast
import builtins
import collections
import functools
import operator
import types
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

from hydra_optim.selection.flow.containers import MISSING
from hydra_optim.selection.flow.operations import KEEP_FIRST, MAKE_FROM_FORM
from hydra_optim.selection.flow.source import encloses_module, is_torchs, source_of
from hydra_optim.selection.flow.statements import Statements
from hydra_optim.selection.flow.values import (
    UNKNOWN,
    Bound,
    Closure,
    Data,
    Endless,
    Mutable,
    OneOf,
    Scope,
    Super,
    blend,
    can_run,
    either,
    is_constant,
)
from hydra_optim.selection.model.patterns import vocabulary

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_PURE = (range, int, float, str, bool, min, max, abs, slice)
# These tell of a tensor's form, and pass on nothing of its values.
_FORM = (
    vocabulary("shape size dim ndim numel dtype device is_cuda requires_grad len") | MAKE_FROM_FORM
)
_CHANGE_IN_PLACE = vocabulary("append extend insert update")
_MOST_EXPRESSIONS = 2_000_000


class Expressions(Statements):
    def __init__(self) -> None:
        super().__init__()
        self._budget = _MOST_EXPRESSIONS
        self._open_calls: list[tuple[ast.AST, int]] = []

    @abstractmethod
    def call_module(
        self, module: nn.Module, arguments: list[Any], named: dict[str, Any]
    ) -> Any: ...

    @abstractmethod
    def call_torch(self, name: str, arguments: list[Any], named: dict[str, Any]) -> Any:
        """Call a method that torch defines for the module in `arguments[0]`."""

    @abstractmethod
    def operation(self, name: str, operands: list[Any]) -> Data:
        """The result of an operator, or of a function that leads to no module."""

    def value(self, node: ast.expr, scope: Scope) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise TimeoutError("the code takes too many steps to follow")
        match node:
            case ast.Name(name):
                return self._variable(name, scope)
            case ast.Attribute(owner, name):
                return self._get(self.value(owner, scope), name)
            case ast.Constant(constant):
                return constant
            case ast.Call():
                return self._call_expression(node, scope)
            case ast.BinOp(left, op, right):
                return self._operate(op, self.value(left, scope), self.value(right, scope))
            case ast.UnaryOp(op, operand):
                return self._operate(op, self.value(operand, scope))
            case ast.Compare(left, [op], [right]):
                return self._operate(op, self.value(left, scope), self.value(right, scope))
            case ast.BoolOp(op, operands):
                return self._and_or(isinstance(op, ast.Or), operands, scope)
            case ast.IfExp(test, body, orelse):
                if (truth := self.truth(self.value(test, scope))) is None:
                    return either(self.value(body, scope), self.value(orelse, scope))
                return self.value(body if truth else orelse, scope)
            case ast.Subscript(container, index):
                return self.item(self.value(container, scope), self.value(index, scope))
            case ast.Slice(lower, upper, step):
                bounds = [part and self.value(part, scope) for part in (lower, upper, step)]
                return self._fold(slice, bounds)
            case ast.Tuple(parts) | ast.List(parts):
                items, is_exact = self._spread(parts, scope)
                if isinstance(node, ast.Tuple):
                    return tuple(items) if is_exact else blend(items)
                return Mutable(items, self.forks, is_exact)
            case ast.Dict(keys, values):
                table = self.mutable({})
                for key, item in zip(keys, values, strict=True):
                    place = self.value(key, scope) if key else UNKNOWN
                    self.set_item(table, place, self.value(item, scope))
                return table
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.JoinedStr(parts):
                pieces = [self.value(part, scope) for part in parts]
                return self._fold(lambda *texts: "".join(texts), pieces)
            case ast.FormattedValue(part, _, spec):
                return self._fold(format, [self.value(p, scope) for p in (part, spec) if p])
            case ast.Lambda():
                return Closure(node, scope)
            case ast.NamedExpr(target, part):
                self.assign(target, result := self.value(part, scope), scope)
                return result
            case ast.Yield(ast.expr() as part) | ast.YieldFrom(part):
                scope.returned.append(blend([self.value(part, scope)]))
                return None
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return blend([self.value(part, scope) for part in parts])

    def _variable(self, name: str, scope: Scope | dict[str, Any]) -> Any:
        while isinstance(scope, Scope):
            # A function that has returned still lends its variables to its closures.
            if name in (variables := scope.variables or scope.last_variables):
                return variables[name]
            scope = scope.outer
        return self.admit(scope.get(name, vars(builtins).get(name, UNKNOWN)))

    def _get(self, owner: Any, name: str, default: Any = UNKNOWN) -> Any:
        if type(owner) is Data:
            return UNKNOWN if name in _FORM else owner
        if type(owner) is OneOf:
            return functools.reduce(either, (self._get(one, name) for one in owner.options))
        if type(owner) is Mutable:  # a config that is a dict
            return self.item(owner, name)
        if type(owner) is tuple:
            return blend(owner)
        found = self.attribute(owner, name)
        if isinstance(found, property):
            instance = owner.instance if type(owner) is Super else owner
            return self.call(found.fget, [instance], {})
        if found is MISSING:
            return UNKNOWN if _makes_up_attributes(type(owner)) else default
        return found

    def _fold(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        if not is_constant(tuple(arguments)):
            return blend(arguments)
        try:
            return self.admit(function(*arguments))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return UNKNOWN

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        if isinstance(op, ast.Not):
            return UNKNOWN if (truth := self.truth(first)) is None else not truth
        if isinstance(op, ast.Is | ast.IsNot):
            if last is None and first is not None and self.truth(first) is not None:
                return isinstance(op, ast.IsNot)
            both = is_constant(operands)
            return (first is last) == isinstance(op, ast.Is) if both else UNKNOWN
        if isinstance(op, ast.In | ast.NotIn) and type(last) is not str:
            members = self.listed(last)
            operands = (first, UNKNOWN if members is None else tuple(members))
        if isinstance(op, ast.Add) and type(first) in (tuple, Mutable):
            left, right = self.listed(first), self.listed(last)
            if left is not None and right is not None:
                return (*left, *right) if type(first) is tuple else self.mutable(left + right)
        if type(op) in _OPERATORS and is_constant(operands):
            return self._fold(_OPERATORS[type(op)], list(operands))
        return self.operation("matmul" if isinstance(op, ast.MatMult) else "", list(operands))

    def _and_or(self, stops_at: bool, operands: list[ast.expr], scope: Scope) -> Any:
        undecided: list[Any] = []
        for operand in operands:
            result = self.value(operand, scope)
            if (truth := self.truth(result)) is stops_at:
                return either(blend(undecided), result) if undecided and stops_at else result
            if truth is None:
                undecided.append(result)
        return blend(undecided) if undecided else result

    def _spread(self, nodes: list[ast.expr], scope: Scope) -> tuple[list[Any], bool]:
        """The values, with `*starred` ones spread out, and whether their number is known."""
        values, is_exact = [], True
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.value(node, scope))
            elif (items := self.listed(starred := self.value(node.value, scope))) is not None:
                values += items
            else:
                values.append(Endless((starred,), is_zip=False))
                is_exact = False
        return values, is_exact

    def _comprehension(
        self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, outer: Scope
    ) -> Mutable:
        scope = Scope({}, outer)
        result = self.mutable({} if isinstance(node, ast.DictComp) else [])

        def fill(loops: list[ast.comprehension]) -> None:
            def body() -> None:
                truths = [self.truth(self.value(test, scope)) for test in loops[0].ifs]
                if False not in truths:
                    result.is_exact &= None not in truths
                    fill(loops[1:])

            if loops:
                self.loop(loops[0].target, self.value(loops[0].iter, scope), body, scope)
            elif isinstance(node, ast.DictComp):
                self.set_item(result, self.value(node.key, scope), self.value(node.value, scope))
            else:
                self.method(result, "append", [self.value(node.elt, scope)])

        fill(node.generators)
        return result

    def _call_expression(self, node: ast.Call, scope: Scope) -> Any:
        target = node.func
        owner = self.value(target.value, scope) if isinstance(target, ast.Attribute) else None
        arguments, _ = self._spread(node.args, scope)
        named = self._keywords(node.keywords, scope)
        if not isinstance(target, ast.Attribute):
            function = self.value(target, scope)
            if function is super:
                cls, instance = arguments or (self._variable("__class__", scope), scope.instance)
                return Super(cls, instance) if cls in type(instance).__mro__ else UNKNOWN
            return self.call(function, arguments, named, getattr(target, "id", ""))
        name, operands = target.attr, [*arguments, *named.values()]
        if type(owner) is Mutable:
            return self.method(owner, name, operands)
        if type(owner) is str and hasattr(str, name):
            return self._fold(getattr(owner, name), arguments)
        if type(owner) is not Data:
            return self.call(self._get(owner, name), arguments, named, name)
        if name in KEEP_FIRST:
            return owner
        result = self._opaque(name, [owner, *operands])
        if name in _CHANGE_IN_PLACE or name.endswith("_"):
            self.add_to(target.value, result, scope)
        return result

    def _keywords(self, keywords: list[ast.keyword], scope: Scope) -> dict[str, Any]:
        named = {}
        for keyword in keywords:
            value = self.value(keyword.value, scope)
            if keyword.arg:
                named[keyword.arg] = value
            elif type(value) is Mutable and isinstance(value.items, dict):
                named |= {k if type(k) is str else "**": v for k, v in value.items.items()}
            else:
                named["**"] = blend([value])
        return named

    def call(
        self, function: Any, arguments: list[Any], named: dict[str, Any], name: str = ""
    ) -> Any:
        """`name` is what the code calls the function."""
        if isinstance(function, nn.Module):
            return self.call_module(function, arguments, named)
        if type(function) is Bound:
            arguments, named = [*function.arguments, *arguments], function.keywords | named
            return self.call(function.function, arguments, named, name)
        if type(function) is OneOf:
            results = [self.call(option, arguments, named) for option in function.options]
            return functools.reduce(either, results)
        if type(function) is Closure:
            return self._enter(function.tree, function.scope, arguments, named)
        if type(function) in (tuple, Mutable):  # a slice of a Sequential
            for member in self.listed(function) or ():
                arguments, named = [self.call(member, arguments, named)], {}
            return arguments[0] if arguments else UNKNOWN
        if type(function) is types.FunctionType:
            if arguments and isinstance(arguments[0], nn.Module) and is_torchs(function):
                return self.call_torch(function.__name__, arguments, named)
            reaches_layers = can_run((*arguments, *named.values())) or encloses_module(function)
            if reaches_layers and (found := source_of(function)):
                return self._enter(*found, arguments, named)
        elif (result := self._builtin(function, arguments, named)) is not MISSING:
            return result
        return self._opaque(name, [function, *arguments, *named.values()])

    def _opaque(self, name: str, operands: list[Any]) -> Any:
        if name in _FORM:
            return UNKNOWN
        for place, operand in enumerate(operands):
            if can_run(operand):  # as in `checkpoint(block, x)`
                return self.call(operand, operands[place + 1 :], {})
        return self.operation(name, operands)

    def _builtin(self, function: Any, arguments: list[Any], named: dict[str, Any]) -> Any:
        if not arguments:
            if function is dict or function is collections.OrderedDict:
                return self.mutable(dict(named))
            return self.mutable([]) if function is list else MISSING
        first, rest = arguments[0], arguments[1:]
        if function is functools.partial:
            return Bound(first, tuple(rest), named)
        if function is getattr and rest:
            return self._get(first, *rest) if type(rest[0]) is str else blend([first])
        if function is hasattr:
            if not isinstance(first, nn.Module) or type(rest[0]) is not str:
                return UNKNOWN
            return self.attribute(first, rest[0]) is not MISSING
        if function is isinstance:
            return _is_instance(first, rest[0])
        if function is range and not is_constant(tuple(arguments)):
            start = first if rest else 0
            counts_up = type(start) is int and len(rest) < 2
            return Endless((range(start, start),), is_zip=False) if counts_up else UNKNOWN
        if any(function is pure for pure in _PURE):
            return self._fold(function, arguments)
        if function is zip:
            return self._zip(arguments)
        if function is enumerate:
            start = [*rest, named.get("start", 0)][0]
            numbers = range(start, start) if type(start) is int else UNKNOWN
            return self._zip([Endless((numbers,), is_zip=False), first])
        if any(function is known for known in (len, list, tuple, reversed, iter)):
            if (items := self.listed(first)) is None:
                return UNKNOWN if function is len else blend([first])
            if function is len:
                return len(items)
            items = items[::-1] if function is reversed else items
            return tuple(items) if function is tuple else self.mutable(items)
        if any(function is known for known in (type, id, callable, print, next, sorted, setattr)):
            return blend(arguments)
        return MISSING

    def _zip(self, iterables: list[Any]) -> Any:
        known = [self.listed(iterable) for iterable in iterables]
        lengths = [len(items) for items in known if items is not None]
        if not lengths:
            return Endless(tuple(iterables))
        return tuple(
            tuple(
                self.nth(iterable, number) if items is None else items[number]
                for iterable, items in zip(iterables, known, strict=True)
            )
            for number in range(min(lengths))
        )

    def _enter(
        self,
        tree: ast.FunctionDef | ast.Lambda,
        outer: Scope | dict[str, Any],
        arguments: list[Any],
        named: dict[str, Any],
    ) -> Any:
        instance = arguments[0] if arguments else None
        call = (tree, id(instance) if isinstance(instance, nn.Module) else 0)
        if self._open_calls.count(call) > 1:  # a recursion whose end we cannot see
            return blend([*arguments, *named.values()])
        variables = self._bind(tree.args, Scope({}, outer), arguments, named)
        scope = Scope(variables, outer, instance, variables)
        self._open_calls.append(call)
        self.run([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body, scope)
        self._open_calls.pop()
        return functools.reduce(either, scope.returned or [None])

    def _bind(
        self, signature: ast.arguments, outer: Scope, arguments: list[Any], named: dict[str, Any]
    ) -> dict[str, Any]:
        """Unknown `*args` or `**kwargs` may fill any parameter that has no setting as default."""
        places = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
        keywords = [argument.arg for argument in signature.kwonlyargs]
        defaults = dict(zip(reversed(places), reversed(signature.defaults), strict=False))
        defaults |= {k: d for k, d in zip(keywords, signature.kw_defaults, strict=True) if d}
        spread = next((i for i, a in enumerate(arguments) if type(a) is Endless), len(arguments))
        is_open = spread < len(arguments) or "**" in named
        unplaced = blend([*arguments[spread:], named.get("**")])
        variables = dict(zip(places, arguments[:spread], strict=False))
        for name in (*places[spread:], *keywords):
            default = self.value(defaults[name], outer) if name in defaults else unplaced
            variables[name] = named.get(name, unplaced if is_open and default is None else default)
        if signature.vararg:
            extra = tuple(arguments[min(spread, len(places)) :])
            variables[signature.vararg.arg] = blend(extra) if spread < len(arguments) else extra
        if signature.kwarg:
            others = {name: value for name, value in named.items() if name not in variables}
            variables[signature.kwarg.arg] = Mutable(others, self.forks, "**" not in others)
        return variables


def _makes_up_attributes(cls: type) -> bool:
    custom = getattr(cls, "__getattr__", nn.Module.__getattr__) is not nn.Module.__getattr__
    return custom or not issubclass(cls, nn.Module)


def _is_instance(value: Any, classes: Any) -> Any:
    classes = classes if type(classes) is tuple else (classes,)
    if type(value) is Mutable:
        value = value.items
    elif not (isinstance(value, nn.Module | tuple) or is_constant(value)):
        return UNKNOWN
    if not all(isinstance(cls, type) for cls in classes):
        return UNKNOWN
    return isinstance(value, classes)
