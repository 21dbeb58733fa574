"""Judges five presets against a model's traced data flow.

Where the flow leaves room, so do the checks: a head must hold the last weights, and may hold the
module around them; a layer that repeats from block to block is neither an input layer nor a head.
"""

import contextvars
import fnmatch
import math
import re
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import nn

from benchmarks.survey.checks import DECAY, EXAMPLES, LOW, planned
from benchmarks.survey.trace import cached_trace, call, record
from hydra_optim.selection import examples

MOST_LAYERS_AT_ONE_DEPTH = 6
WITH_EXAMPLES = contextvars.ContextVar("with_examples", default=False)


@dataclass(frozen=True)
class Specimen:
    build: Callable[[], nn.Module]
    inputs: Callable[[], tuple | dict]
    vision: str | None = None
    """The tower's path: "" for a bare image model, None if there is no tower to check."""
    apart: tuple[str, ...] = ()
    """The paths of other parts that count their depth alone, as a text tower does."""
    device: str = "meta"
    """For the trace. Code that branches on values needs the CPU."""
    headless: tuple[str, ...] = ()
    """The paths of parts that give features, with no projection."""
    run: Callable | None = None
    """Takes the model and the inputs, where training does more than call the model."""
    first: str = ""
    """Globs of input layers that the trace misses, from a reading of the model's code."""
    last: str = ""
    """The same for output layers. The trace takes what runs under `no_grad` for a later layer."""
    hidden: str = ""
    """The same for hidden matrices, which it also leaves open in a very shallow model."""

    def call(self, model, inputs):
        return call(partial(self.run, model) if self.run else model, inputs)


class Suite:
    def __init__(self, specimens):
        self._specimens = specimens

    def names(self):
        return list(self._specimens())

    def checks(self, name):
        specimen = self._specimens()[name]
        specimen = specimen() if callable(specimen) else specimen
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = specimen.build()
        return judge_of(name, model, specimen).checks()


def judge_of(name, model, specimen):
    with warnings.catch_warnings(action="ignore"):
        if WITH_EXAMPLES.get():
            EXAMPLES[model] = _example(specimen)
        return Judge(model, cached_trace(name, model, partial(_record, specimen)), specimen)


def _example(specimen):
    """It has run already, on the specimen's own device, and holds for any model of these names."""
    with torch.device(specimen.device):
        model, inputs = specimen.build(), specimen.inputs()
        run = partial(specimen.call, weakref.proxy(model), inputs)
        examples.record(model, example := examples.run_once(run))
    return example


def _record(specimen):
    torch.manual_seed(0)
    with torch.device(specimen.device):
        return record(specimen.build(), specimen.inputs(), specimen.call)


def _paths_above(name):
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _layers(names):
    """Weight norm keeps one layer's weight as two tensors."""
    return sum(not name.endswith((".original0", ".weight_g")) for name in names)


def _inside(name, path):
    return not path or name.startswith(f"{path}.")


class Judge:
    def __init__(self, model, trace, specimen):
        self.model, self.trace = model, trace
        self.vision, self.headless = specimen.vision, specimen.headless
        self.apart = [path for path in (specimen.vision, *specimen.apart) if path]
        self.tensors = dict(model.named_parameters())
        self.modules = dict(model.named_modules())
        self.weights = [name for name in trace.before if self.tensors[name].requires_grad]
        stated = map(self._named, (specimen.first, specimen.last, specimen.hidden))
        self.stated_first, self.stated_last, self.stated_hidden = stated

    def _named(self, globs):
        found = [fnmatch.filter(self.tensors, glob) for glob in globs.split()]
        assert all(found), f"one of {globs} fits no parameter"
        return set().union(*found)

    def checks(self):
        """A preset is left out if the model has nothing for it, since it is rightly refused."""
        matrices = {name for name, tensor in self.tensors.items() if tensor.ndim > 1}
        if len(matrices) > 1 and not hasattr(self.model, "group_matcher"):
            yield "layer_decay", self.layer_decay
        if matrices - self.first - self.last:
            yield "muon", self.muon
        if self.last:
            yield "head_highlr", partial(self.head, "head_highlr", lambda entry: entry.lr > 1)
        if self.last and matrices - self.last:
            yield "linear_probe", partial(self.head, "linear_probe", lambda e: not e.frozen)
        if self.vision is not None:
            yield "vision_lowlr", self.vision_lowlr

    @cached_property
    def repeated(self):
        """Weights with a twin, before or after them, in another block of the same list."""
        places = defaultdict(list)
        for name in self.trace.before:
            owner = re.sub(r"\d+(?=\.\w+\.)", "N", name)
            places[owner, self.tensors[name].shape].append(name)
        in_list = {name for names in places.values() if len(names) > 1 for name in names}
        return in_list & {name for pair in self.blocks_in_series for _, b in pair for name in b}

    @cached_property
    def members(self):
        members = defaultdict(set)
        for name in self.trace.before:
            for path in _paths_above(name):
                members[path].add(name)
        return members

    @cached_property
    def blocks_in_series(self):
        """Neighbours in a list, of one class and several weights, where one feeds the other."""
        pairs = []
        for path, module in self.modules.items():
            if isinstance(module, nn.ModuleList | nn.Sequential):
                paths = [f"{path}.{name}".lstrip(".") for name in module._modules if name.isdigit()]
                blocks = [(p, self.members[p]) for p in paths if _layers(self.members[p]) > 1]
                for one, other in pairwise(blocks):
                    alike = type(self.modules[one[0]]) is type(self.modules[other[0]])
                    if alike and any(self.trace.before[name] & one[1] for name in other[1]):
                        pairs.append((one, other))
        return pairs

    @cached_property
    def uniform_blocks(self):
        """Blocks with a neighbour of the very same shapes. What they list are their parts."""

        def shapes(path):
            return [tensor.shape for tensor in self.modules[path].parameters()]

        pairs = [(one, other) for (one, _), (other, _) in self.blocks_in_series]
        for path in self.modules:  # blocks that are attributes of their own, as `B1` and `B2` are
            following = re.sub(r"(?<=[^.\d])\d+$", lambda number: str(int(number[0]) + 1), path)
            if following != path and following in self.modules:
                pairs.append((path, following))
        return {path for pair in pairs if shapes(pair[0]) == shapes(pair[1]) for path in pair}

    @cached_property
    def first(self):
        """Not cross-attention, which reads the text afresh in each block."""
        readers = self.trace.first.intersection(self.weights) - self.repeated
        endings = Counter(tuple(name.split(".")[-3:]) for name in self.trace.first)
        return {name for name in readers if endings[tuple(name.split(".")[-3:])] < 4}

    @cached_property
    def last(self):
        last = self.trace.last.intersection(self.weights) - self.repeated | self.stated_last
        return {name for name in last if not any(_inside(name, path) for path in self.headless)}

    @cached_property
    def trunk(self):
        """The weights that no reasonable head holds."""
        after = Counter(name for names in self.trace.gradient_before.values() for name in names)
        closed = set()
        for path in {path for name in self.trace.last for path in _paths_above(name)}:
            inside = self.members[path]
            outside = (b for name, b in self.trace.gradient_before.items() if name not in inside)
            has_input = any(not self.trace.before[name] for name in inside)
            if not has_input and all(map(inside.isdisjoint, outside)):
                closed |= inside
        if (base := getattr(self.model, "base_model_prefix", None)) in self.members:
            closed |= set(self.weights) - self.members[base]  # transformers' word for the trunk
        near_the_end = 2 * max(len(self.trace.last), 1)
        return {name for name in self.weights if after[name] > near_the_end} - closed - self.last

    def head(self, preset, is_in_head):
        plan = planned(self.model, preset)
        yield from (f"{n} is not in the head" for n in self.last if not is_in_head(plan[n]))
        stated = self.stated_first | self.stated_hidden
        for name in (self.trunk | stated) - self.trace.tables:  # a table may be tied to the head
            if is_in_head(plan[name]):
                yield f"{name} is in the head"

    def muon(self):
        plan = planned(self.model, "muon")
        for name in self.weights:
            on_muon = "muon" in plan[name].rules
            if name in self.first or name in self.last or name in self.trace.tables:
                if on_muon:
                    yield f"{name} is on Muon"
            elif not on_muon and name in self.trunk and self._is_plain_matrix(name):
                yield f"{name} is not on Muon"
        yield from (f"{n} is on Muon" for n in self.stated_first if "muon" in plan[n].rules)
        yield from (
            f"{n} is not on Muon" for n in self.stated_hidden if "muon" not in plan[n].rules
        )

    def _is_plain_matrix(self, name):
        """Routers, filters over one channel, and what feeds attention scores may stay off Muon."""
        owner = self.modules[name.rpartition(".")[0]]
        is_layer = isinstance(owner, nn.Linear | nn.modules.conv._ConvNd)
        is_special = re.search(r"gate\.|router|cpb_mlp", name) or name in self.trace.first
        return is_layer and min(self.tensors[name].shape[:2]) > 4 and not is_special

    def vision_lowlr(self):
        plan = planned(self.model, "vision_lowlr")
        for name in self.weights:
            is_low = math.isclose(plan[name].lr, LOW)
            if is_low and (name in self.last or not _inside(name, self.vision)):
                yield f"{name} is in the tower"
            elif not is_low and name in self.trunk and _inside(name, self.vision):
                yield f"{name} is not in the tower"

    def layer_decay(self):
        plan = planned(self.model, "layer_decay")
        n = {name: round(math.log(plan[name].lr, DECAY)) for name in self.weights}
        parts = defaultdict(set)
        for name in self.weights:
            parts[self._part(name)].add(name)
        for part, names in parts.items():
            if not hasattr(self.modules[part], "group_matcher"):  # timm's count is its own oracle
                own = {name: n[name] for name in n if name in names}
                # A decoder must not start again below the top of its encoder.
                yield from self._falls(own, own if part else n)
                yield from self._wrong_depths(own, part)

    def _falls(self, n, earlier):
        for name, depth in n.items():
            for other in (self.trace.before[name] - self.trace.last - self.last) & earlier.keys():
                if earlier[other] < depth:
                    yield f"{name} has n={depth}, after a layer with n={earlier[other]}"

    def _part(self, name):
        """Towers, and models that a library counts for itself, each have their own depth."""
        for path in reversed(_paths_above(name)):
            module = self.modules[path]
            is_model = hasattr(module, "base_model_prefix") or hasattr(module, "group_matcher")
            if is_model or path in self.apart:
                return path
        return ""

    def _wrong_depths(self, n, part):
        yield from (f"the last layer {k} has n={n[k]}" for k in self.last & n.keys() if n[k])
        # What follows a tower trains at the full lr.
        towered = {name for name in self.weights if self._part(name)} if not part else set()
        counted = {k for k in n if k in self.trunk and towered.isdisjoint(self.trace.before[k])}
        for name in self.first & counted:
            if not n[name]:
                yield f"the input layer {name} has n=0"
        for (path, one), (_, other) in self.blocks_in_series:
            if self.uniform_blocks.intersection(_paths_above(path)):
                continue
            if one <= counted and len({n.get(name) for name in one | other}) == 1:
                yield f"{path} and the block after it share n={n[min(one)]}"
        lumps = Counter((re.sub(r"\d+\.\w+$", "N", name), n[name]) for name in counted)
        for (path, depth), size in lumps.items():
            if size > MOST_LAYERS_AT_ONE_DEPTH and self._in_series(path.removesuffix("N")):
                yield f"{size} layers of {path} share n={depth}"

    def _in_series(self, prefix):
        names = {name for name in self.weights if name.startswith(prefix)}
        return max(len(self.trace.before[name] & names) for name in names) == len(names) - 1
