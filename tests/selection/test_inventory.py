import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from hydra_optim import ConfigError
from hydra_optim.selection.model.inventory import Inventory
from tests.selection.helpers import Parts, depths, language_model, selected


def listing(model):
    return [(parameter.name, parameter.shape) for parameter in Inventory(model).parameters]


def torch_listing(model):
    return [(name, tuple(tensor.shape)) for name, tensor in model.named_parameters()]


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def test_parameters_come_in_torchs_order():
    model = language_model()
    assert listing(model) == torch_listing(model)


def test_a_tied_tensor_is_one_parameter_with_every_name():
    model = language_model(tied=True)
    inventory = Inventory(model)
    tied = inventory.parameters[0]
    assert tied.names == ("embed.weight", "head.weight")
    assert tied.owners == (model.embed, model.head)
    assert [p.index for p in inventory.parameters] == list(range(len(list(model.parameters()))))


def test_wrappers_at_any_level_leave_no_trace(process_group):
    model = language_model()
    names, layers = torch_listing(model), depths(model)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    for wrapper in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        wrapped = torch.compile(wrapper(model), backend="eager")
        assert listing(wrapped) == names
        assert depths(wrapped) == layers
        model.cpu()  # DataParallel moves a model to the GPU, if there is exactly one


def test_a_users_own_module_named_module_stays():
    model = Parts(module=nn.Linear(2, 2, bias=False))
    assert listing(nn.DataParallel(model)) == [("module.weight", (2, 2))]


def test_fully_shard_keeps_names_shapes_and_classes(process_group):
    model = language_model()
    names = torch_listing(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    fully_shard(model.head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert listing(model) == names
    assert "head.weight" in selected(model, module="Linear")


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_fsdp1_with_original_parameters_gives_their_shapes(process_group):
    model = language_model()
    names = torch_listing(model)
    model.blocks[0] = fsdp1(model.blocks[0], use_orig_params=True)
    wrapped = fsdp1(model, use_orig_params=True)
    for tensor in wrapped.parameters():  # as on more than one rank
        tensor.data = tensor.data.flatten()
    assert listing(wrapped) == names
    with pytest.raises(ConfigError, match="pass the wrapper"):
        Inventory(model)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_fsdp1_with_flat_parameters_is_refused(process_group):
    with pytest.raises(ConfigError, match="use_orig_params=True"):
        Inventory(fsdp1(language_model()))


def test_a_stand_in_for_zero_3_gives_the_recorded_shape():
    layer = nn.Linear(3, 5, bias=False)
    layer.weight.ds_shape, layer.weight.data = layer.weight.shape, torch.empty(0)
    assert listing(layer) == [("weight", (5, 3))]


def test_a_parametrized_weight_belongs_to_its_layer():
    model = Parts(fc=nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3, bias=False)))
    assert selected(model, module="Linear") == {"fc.parametrizations.weight.original"}


def test_a_child_may_point_back_at_its_parent():
    model = Parts(child=nn.Linear(2, 2))
    model.child.parent = model
    assert listing(model) == torch_listing(model)


def test_a_lazy_module_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"fc\.weight .* forward pass"):
        Inventory(Parts(fc=nn.LazyLinear(3)))


def test_parameters_in_place_of_the_model_are_refused():
    with pytest.raises(ConfigError, match="got generator"):
        Inventory(language_model().parameters())
