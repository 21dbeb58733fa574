"""What `example=` records, and which functions take it."""

import copy
import dataclasses
import pickle
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import hydra_optim
from hydra_optim import ConfigError, compose, resolve
from tests.selection import structures as s
from tests.selection.helpers import Parts, by_path, depths, mlp, selected, under
from tests.selection.test_structures import each_kind, nonzero

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

X, IDS = torch.ones(2, 4), torch.ones(2, 3, dtype=torch.long)


class Forkless(Parts):
    """Nothing but a run shows that `first` reads the input and that `left` and `right` end it."""

    def __init__(self):
        super().__init__(
            left=nn.Linear(8, 2),
            first=nn.Linear(4, 8),
            right=nn.Linear(8, 2),
            middle=nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)),
        )

    def loss(self, x):
        features = self.middle(self.first(x))
        return self.left(features).sum() + self.right(features).sum()


class Fork(Forkless):
    forward = eval("lambda self, x: self.loss(x)")  # it has no source


def ends(model, example):
    """The modules that hold the input layers' weights, and those that hold the heads'."""
    return tuple(
        {name.rpartition(".")[0] or name for name in selected(model, example=example, role=role)}
        for role in ("input_layer", "head")
    )


FORK = ({"first"}, {"left", "right"})


@each_kind
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_structure_against_a_hand_count(model, inputs, head, first, layers, device):
    model = copy.deepcopy(model).to(device).requires_grad_(False).eval()

    def example():
        return model(*inputs)

    matrices = {name for name, tensor in model.named_parameters() if tensor.ndim > 1}
    assert selected(model, example=example, role="head") == under(model, *head)
    hidden = selected(model, example=example, role="hidden_matrix")
    assert hidden == matrices - under(model, *head, *first)
    assert nonzero(depths(model, example)) == by_path(model, layers)


def with_a_penalty(model):
    return model.loss(X) + sum(weight.square().sum() for weight in model.parameters())


STYLES = {
    "loss": lambda model: model.loss(X),
    "made inside": lambda model: model.loss(torch.zeros(2, 4)),
    "from numpy": lambda model: model.loss(torch.from_numpy(X.numpy())),
    "backward": lambda model: model.loss(X).backward(),
    "number": lambda model: model.loss(X).item(),
    "no_grad": torch.no_grad()(lambda model: model.loss(X)),
    "inference": torch.inference_mode()(lambda model: model.loss(X)),
    "autocast": torch.autocast("cpu")(lambda model: model.loss(X)),
    "checkpoint": lambda model: checkpoint(model.loss, X, use_reentrant=False),
    "reentrant": lambda m: checkpoint(m.loss, X.clone().requires_grad_(), use_reentrant=True),
    "vmap": lambda model: torch.vmap(model.loss)(X),
    "twice": lambda model: [model.loss(X), model.loss(X)],
    "penalty": with_a_penalty,
}


@pytest.mark.parametrize("run", STYLES.values(), ids=STYLES)
def test_ways_to_write_an_example(run):
    model = Forkless()
    assert ends(model, lambda: run(model)) == FORK


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_planning_without_gradients(mode):
    model = Forkless()
    with mode():
        assert ends(model, lambda: model.loss(X)) == FORK


def test_a_value_on_the_meta_device_counts_as_zero():
    model = Forkless().to("meta")
    assert (
        ends(model, lambda: float(loss) if not (loss := model.loss(X)).isnan() else 1 / 0) == FORK
    )


def test_what_is_computed_and_dropped_is_no_head():
    model = Parts(a=nn.Linear(4, 8), dropped=nn.Linear(8, 3), b=nn.Linear(8, 2))

    def example():
        model.dropped(features := model.a(X))
        model.b(features).sum().backward()

    assert ends(model, example) == ({"a"}, {"b"})


class Constants(Parts):
    def __init__(self):
        layers = {name: nn.Linear(4, 8) for name in ("read", "held", "kept", "made", "drawn", "q")}
        super().__init__(**layers, out=nn.Linear(8, 2), queries=nn.Parameter(torch.ones(2, 4)))
        self.register_buffer("grid", torch.ones(2, 4))
        self.cache = {"grid": torch.ones(2, 4)}

    def forward(self, x):
        return self.loss(x)

    def loss(self, x):
        made = torch.arange(4.0).to(x) + torch.zeros_like(x)
        constants = self.held(self.grid) + self.kept(self.cache["grid"]) + self.made(made)
        noise = self.drawn(torch.randn(2, 4))
        return self.out(self.read(input=x) + constants + noise + self.q(self.queries))


@pytest.mark.parametrize("method", ["__call__", "loss"])
def test_constants_are_no_input_but_noise_is(method):
    model = Constants()
    assert ends(model, lambda: getattr(model, method)(X)) == ({"read", "drawn"}, {"out"})


def test_a_model_that_holds_its_own_data():
    model = Forkless()
    model.register_buffer("points", X.clone())
    assert ends(model, lambda: model.loss(model.points)) == FORK


def test_how_a_bare_matrix_is_used_decides_what_it_is():
    shapes = dict.fromkeys(("a", "b", "c", "d", "e", "f", "g"), (8, 8)) | {"stacked": (2, 8, 8)}
    model = Parts(**{name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()})

    def example():
        x = model.a[IDS[0]] @ model.b.T
        x = torch.cat([x, model.c.repeat(2, 1)])[:8] + model.d
        x = F.linear(x, model.e * x.mean())  # modulated, as in StyleGAN
        x = torch.einsum("ti,tio->to", x, model.stacked[x.argmax(-1) % 2])
        return F.linear(x, model.f) @ model.g

    assert selected(model, example=example, role="embedding") == {"a"}
    assert selected(model, example=example, role="head") == {"g"}
    assert selected(model, example=example, role="hidden_matrix") == {"b", "e", "stacked", "f"}


def test_a_matrix_that_is_applied_to_learned_queries_is_a_map():
    model = Parts(a=nn.Linear(4, 8), out=nn.Linear(8, 2))
    model.queries, model.w = nn.Parameter(torch.ones(2, 8)), nn.Parameter(torch.ones(8, 8))

    def example():
        return model.out(model.a(X) + model.queries @ model.w)

    assert selected(model, example=example, role="hidden_matrix") == {"w"}


def test_a_head_whose_choice_steers_another_is_still_a_head():
    model = Parts(a=nn.Linear(4, 8), choose=mlp(8, 8, 3), out=nn.Linear(8, 2))

    def example():
        scores = model.choose(features := model.a(X))
        return scores.sum() + model.out(features * scores.argmax()).sum()

    assert ends(model, example) == ({"a"}, {"choose.2", "out"})


def test_a_penalty_on_the_weights_uses_no_layer():
    model = Forkless()
    model.unused = nn.Linear(5, 3)
    hidden = selected(model, example=lambda: with_a_penalty(model), role="hidden_matrix")
    assert hidden == {"middle.0.weight", "unused.weight"}


def test_what_is_written_into_a_view_is_in_its_base():
    model = mlp(4, 8, 8, 2)

    def example():
        buffer = torch.zeros(2, 8)
        buffer[:, :8].add_(model[0](X))
        return model[2:](buffer)

    assert ends(model, example) == ({"0"}, {"4"})


def test_a_tied_tensor_goes_by_the_module_that_uses_it():
    model = Parts(out=nn.Linear(8, 9, bias=False), table=nn.Embedding(9, 8), mix=nn.Linear(8, 8))
    model.table.weight = model.out.weight
    head = selected(model, example=lambda: model.out(model.mix(model.table(IDS))), role="head")
    assert head == {"out.weight"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_generator_ends_in_a_head_and_its_critic_reads_input(order):
    models = {"maker": mlp(3, 8, 8, 4), "critic": mlp(4, 8, 8, 1)}

    def example():
        batches = [X, models["maker"](torch.randn(2, 3))][::order]
        return [models["critic"](batch) for batch in batches]

    assert ends(models, example) == ({"maker.0", "critic.0"}, {"maker.4", "critic.4"})


def test_the_parts_of_a_mapping_may_run_in_series():
    models = {"late": mlp(8, 8, 2), "early": mlp(4, 8, 8), "scale": nn.Parameter(torch.ones(()))}
    found = ends(models, lambda: models["late"](models["early"](X)) * models["scale"])
    assert found == ({"early.0"}, {"late.2"})


def test_a_block_that_is_skipped_at_random_keeps_its_depth():
    model = Parts(a=nn.Linear(4, 8), blocks=s.stack(6), out=nn.Linear(8, 2))
    found = depths(model, lambda: model.out(model.blocks[4:](model.blocks[:3](model.a(X)))))
    layers = {"a": 7} | {f"blocks.{i}": 6 - i for i in range(6)}
    assert nonzero(found) == by_path(model, layers)


def test_a_decoder_starts_where_the_features_grow():
    down = nn.Sequential(s.Convs(3, 8), nn.Upsample(scale_factor=0.5), s.Convs(8, 8))
    up = nn.ConvTranspose2d(8, 8, 2, stride=2)
    model = nn.Sequential(down, up, s.Convs(8, 8), nn.Conv2d(8, 2, 1))
    vision = selected(model, example=lambda: model(torch.ones(2, 3, 8, 8)), role="vision")
    assert vision == under(model, "0")


def test_weights_outside_the_model_are_neither_layers_nor_input():
    model, before, after = Forkless(), nn.Linear(4, 4), nn.Linear(1, 1)
    assert ends(model, lambda: after(model.loss(before(X))[None])) == FORK


def unseen_kernel(x):
    out = torch.empty_like(x)
    out.detach().numpy()[:] = 1
    return out


def test_the_flow_goes_on_through_a_kernel_that_torch_does_not_see():
    model = mlp(4, 8, 8, 2)
    assert ends(model, lambda: model[2:](model[1](Kernel.apply(model[0](X))))) == ({"0"}, {"4"})
    model[1] = Parts()
    model[1].forward = unseen_kernel
    assert ends(model, lambda: model(X)) == ({"0"}, {"4"})


class Kernel(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())


def test_a_scripted_model_is_recorded():
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        model = torch.jit.script(mlp(4, 8, 8, 2))
    assert ends(model, lambda: model(X)) == ({"0"}, {"4"})


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def checkpointed(model):
    model.middle = checkpoint_wrapper(model.middle)
    return model


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    model.middle = FullyShardedDataParallel(model.middle, **options)
    return FullyShardedDataParallel(model, **options)


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.middle)
    return fully_shard(model)


def never_compile(graph, inputs):
    return graph


def compiled(model):
    return torch.compile(model, backend=never_compile)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:When using")
@pytest.mark.parametrize(
    "wrap", [nn.parallel.DistributedDataParallel, compiled, checkpointed, fsdp1, fsdp2]
)
def test_a_wrapped_model_is_recorded_and_then_trains_as_a_bare_one(wrap, one_rank):
    bare = Fork()
    model = wrap(copy.deepcopy(bare))
    assert ends(model, lambda: model(X).backward()) == FORK
    if wrap is not fsdp2 or hasattr(model, "reset_iter_state"):
        with pytest.raises(ConfigError, match="example raised RuntimeError"):
            resolve(model, compose(), example=lambda: model(X.T))
    losses = []
    for net in (bare, model):
        cfg = compose("optimizer=sgd", "group=head_highlr")
        optimizer = hydra_optim.build_optimizer(net, cfg, example=lambda net=net: net(X))
        for _ in range(2):
            optimizer.zero_grad()
            net(X).backward()
            optimizer.step()
        losses.append(net(X).item())
    assert losses[1] == pytest.approx(losses[0])


@pytest.mark.slow
@pytest.mark.parametrize("use_dora", [False, True])
def test_peft_changes_no_role(use_dora):
    config = peft.LoraConfig(target_modules=["first", "left", "middle.0"], use_dora=use_dora, r=2)
    model = peft.get_peft_model(Fork(), config)
    first, head = ({p.split(".")[2] for p in paths} for paths in ends(model, lambda: model(X)))
    assert (first, head) == FORK


def frozen(model):
    return {name for name, tensor in model.named_parameters() if not tensor.requires_grad}


def test_freeze_takes_an_example():
    model = Forkless()
    hydra_optim.freeze(model, compose("group=linear_probe"), example=lambda: model.loss(X))
    assert frozen(model) == under(model, "first", "middle")


def test_a_monitor_and_replan_keep_the_roles_of_the_build():
    model, runs = Forkless(), []
    optimizer = hydra_optim.build_optimizer(
        model, compose("group=head_highlr"), example=lambda: runs.append(model.loss(X))
    )
    hydra_optim.replan(optimizer, model, compose("group=linear_probe"))
    assert frozen(model) == under(model, "first", "middle")
    monitor = hydra_optim.Monitor(model, optimizer, every=1, by={"ends": {"role": "head"}})
    model.loss(X).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm()
    optimizer.step()
    assert (monitor.metrics["grad_norm/ends"], len(runs)) == (pytest.approx(expected.item()), 1)
    assert b"selection.flow" not in pickle.dumps(optimizer)


def test_replan_records_a_model_that_has_grown():
    model, cfg = Forkless(), compose("group=linear_probe")
    optimizer = hydra_optim.build_optimizer(model, cfg, example=lambda: model.loss(X))
    model.left = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    hydra_optim.replan(optimizer, model, cfg, example=lambda: model.loss(X))
    assert frozen(model) == under(model, "first", "middle", "left.0")


def test_replan_drops_a_recording_of_other_parameters():
    model, cfg = mlp(4, 8, 2), compose("group=linear_probe")
    optimizer = hydra_optim.build_optimizer(model, cfg, example=lambda: model(X))
    hydra_optim.replan(optimizer, model.insert(0, nn.Linear(4, 4)), cfg)
    assert frozen(model) == under(model, "0", "1")


def test_export_names_the_roles_that_the_example_shows():
    model, runs = Forkless(), []
    heads = [*model.left.parameters(), *model.right.parameters()]
    others = [*model.first.parameters(), *model.middle.parameters()]
    old = torch.optim.SGD([{"params": others}, {"params": heads, "lr": 1}], lr=0.1)
    text = hydra_optim.export(model, old, example=lambda: runs.append(model.loss(X)))
    assert [rule.select for rule in OmegaConf.create(text).group.values()] == [{"role": "head"}]
    assert len(runs) == 1


def needs_gradients(model):
    model.loss(X).backward()
    return model.first.weight.grad.norm()


@pytest.mark.parametrize(
    ("example_for", "message"),
    [
        (lambda model: X, "got a Tensor. Give a function without arguments"),
        (lambda model: model, "got a Forkless. Give a function without arguments"),
        (lambda model: model.loss, "raised TypeError: .*'x'. Give a function without arguments"),
        (lambda model: lambda: model.loss(X.T), "raised RuntimeError: mat1 .* training mode"),
        (lambda model: lambda: needs_gradients(model), r"backward\(\) is skipped"),
        (lambda model: lambda: None, "gave no data to any parameter"),
        (lambda model: lambda: copy.deepcopy(model).loss(X), "not a copy"),
        (lambda model: lambda: Forkless().loss(X), "not a copy"),
    ],
)
def test_a_bad_example_is_refused(example_for, message):
    model = Forkless()
    with pytest.raises(ConfigError, match=message):
        resolve(model, compose(), example=example_for(model))


def test_code_that_needs_values_is_refused_on_the_meta_device():
    model = Forkless().to("meta")
    with pytest.raises(ConfigError, match="meta device has no values"):
        resolve(model, compose(), example=lambda: model.loss(X).tolist())


def test_an_example_is_refused_once_zero_3_has_cut_up_the_model():
    model = mlp(4, 8, 2)
    weight = model[0].weight
    weight.ds_shape, weight.data = weight.shape, torch.empty(0)  # as DeepSpeed leaves it
    with pytest.raises(ConfigError, match=r"ZeRO-3.*Leave the example out"):
        resolve(model, compose("group=head_highlr"), example=lambda: pytest.fail("it ran"))


def test_a_table_of_classes_is_in_the_head_even_if_the_labels_pick_a_row():
    model = Parts(body=mlp(4, 8, 8, 8, 8), aim=nn.Linear(8, 6), items=nn.Embedding(3, 6))

    def against(rows):
        return F.cosine_similarity(model.aim(model.body(X))[:, None], rows, dim=-1)

    def among_all():
        every_row = model.items.weight.expand(2, 3, 6)
        return against(torch.cat([model.items(IDS), every_row], 1))

    assert selected(model, example=among_all, role="head") == under(model, "aim", "items")
    only_picked = selected(model, example=lambda: against(model.items(IDS)), role="head")
    assert only_picked == under(model, "aim")


def test_a_head_is_still_last_if_other_layers_read_its_output_under_no_grad():
    model = Parts(body=mlp(4, 8, 8, 8), steer=nn.Linear(8, 4), other=nn.Linear(8, 2))

    def example():
        features = model.body(X)
        steering = model.steer(features)
        with torch.no_grad():
            target = model.other(model.body(steering))
        return steering, model.other(features) - target

    assert selected(model, example=example, role="head") == under(model, "steer", "other")
    assert depths(model, example)["steer.weight"] == 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_network_that_the_example_leaves_out_is_warned_of_unless_it_is_frozen(is_frozen):
    model = Parts(online=mlp(4, 8, 8, 2), target=mlp(4, 8, 8, 2).requires_grad_(not is_frozen))
    with warnings.catch_warnings(record=True, action="always") as caught:
        resolve(model, compose("group=layer_decay"), example=lambda: model.online(X))
    said = ["no run of the example shows how online, target" in str(w.message) for w in caught]
    assert said == ([] if is_frozen else [True])


@dataclasses.dataclass
class Outputs:
    mean: torch.Tensor
    scale: torch.Tensor


@pytest.mark.parametrize("holder", [Outputs, torch.distributions.Normal])
def test_the_output_may_be_a_dataclass_or_a_distribution(holder):
    model = Forkless()
    model.dropped = nn.Linear(8, 2)

    def example():
        features = model.middle(model.first(X))
        model.dropped(features)
        return holder(model.left(features), model.right(features).exp())

    assert selected(model, example=example, role="head") == under(model, "left", "right")
