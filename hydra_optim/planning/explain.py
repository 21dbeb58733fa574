"""One parameter's settings, with the arithmetic behind them."""

from collections.abc import Mapping

from hydra_optim.planning.groups import ParameterPlan
from hydra_optim.planning.rules import Product
from hydra_optim.planning.table import brief, extras, printable
from hydra_optim.planning.targets import Target


def explanation(parameter: ParameterPlan, targets: Mapping[str, Target]) -> str:
    outcome = parameter._outcome
    ties = f", tied to {', '.join(parameter.aliases)}" if parameter.aliases else ""
    lines = [
        f"{parameter.name} {list(parameter.shape)}{ties}",
        f"  rules: {', '.join(outcome.rules) or 'none'}",
    ]
    if outcome.lr is None or outcome.weight_decay is None:
        freezer = outcome.winners.get("freeze")
        lines.append(f"  frozen by group.{freezer}" if freezer else "  frozen: it came that way")
    else:
        lines.append(f"  optimizer: {outcome.optimizer} ({targets[outcome.optimizer].name})")
        lines += [f"  not orthogonalised: {outcome.not_on_muon}"] if outcome.not_on_muon else []
        lines += _arithmetic("lr", outcome.lr) + _arithmetic("weight_decay", outcome.weight_decay)
        lines += [f"  {extra}" for extra in extras(outcome, outcome.winners)]
    return "\n".join(map(printable, lines))


def _arithmetic(setting: str, product: Product) -> list[str]:
    return [
        f"  {setting} = {brief(product.value)}",
        f"      {brief(product.base):<10} {product.source}",
        *(f"    × {brief(f.value):<10} {f.source}: {f.reason}" for f in product.factors),
    ]
