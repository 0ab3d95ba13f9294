import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from nvfp4_linear import NVFP4Error, NVFP4Experts, NVFP4Linear, load, quantize_model, save
from tests.nvfp4_linear.support import DATA, same_state

TOKENS = torch.arange(6).view(2, 3)


class Net(nn.Module):
    """Has each kind of tensor that a skeleton lacks."""

    def __init__(self, width=72):
        super().__init__()
        self.embed, self.norm = nn.Embedding(8, 64), nn.BatchNorm1d(3)
        self.up, self.down = nn.Linear(64, width), nn.Linear(width, 64, bias=False)
        self.shared = self.again = nn.Linear(64, 64)
        self.head = nn.Linear(64, 8, bias=False)
        self.head.weight = self.embed.weight
        self.up.gain = nn.Parameter(torch.rand(()), requires_grad=False)
        self.register_buffer("positions", torch.randn(3, 64), persistent=False)
        self.shift = torch.randn(())
        self.eval()

    def forward(self, tokens):
        x = self.norm(self.embed(tokens) + self.positions + self.shift)
        return self.head(self.again(self.shared(self.down(self.up(x) * self.up.gain))))


def skeleton(make=Net):
    with torch.device("meta"):
        return make()


@pytest.fixture
def model(tmp_path):
    model = quantize_model(Net())
    save(model, tmp_path)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skeleton_becomes_the_model(tmp_path, device, dtype):
    model = quantize_model(Net().to(device, dtype))
    save(model, tmp_path)
    loaded = skeleton()
    assert load(loaded, tmp_path, device=device) is loaded
    assert torch.equal(loaded(TOKENS.to(device)), model(TOKENS.to(device)))
    assert same_state(loaded, model)
    assert loaded.up.backend == model.up.backend
    assert loaded.head.weight is loaded.embed.weight
    assert loaded.shared is loaded.again
    assert (loaded.up.bias.requires_grad, loaded.up.gain.requires_grad) == (True, False)
    assert not loaded.up.training


def empty_weights():
    with pytest.importorskip("accelerate").init_empty_weights():
        return Net()


@pytest.mark.parametrize(
    "make",
    [Net, empty_weights, lambda: quantize_model(Net()), lambda: quantize_model(Net()).to("meta")],
)
def test_any_other_form_of_the_model_loads_too(model, tmp_path, make):
    loaded = load(make(), str(tmp_path))
    assert same_state(loaded, model)
    assert loaded.head.weight is loaded.embed.weight


def test_no_float_matrix_of_a_quantized_layer_is_made(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 256))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    save(quantize_model(make()), tmp_path)
    sizes = []
    with Watch():
        load(skeleton(make), tmp_path)
    assert max(sizes) == 256


def test_the_model_does_not_depend_on_the_file(model, tmp_path):
    loaded, file = load(skeleton(), tmp_path), tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert same_state(loaded, model)


def test_the_config_is_the_stored_formats(model, tmp_path):
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "nvfp4_tl",
        "format_version": 1,
        "ignore": ["head"],
        "in_features": {"down": 72},
    }


def test_activation_settings_are_kept_unless_overruled(tmp_path):
    def settings(**options):
        loaded = load(skeleton(), tmp_path, **options)
        return loaded.up.activations, loaded.down.activations

    save(model := quantize_model(Net(), activations="fp8"), tmp_path)
    assert (settings(), settings(activations="a16")) == (("fp8", "fp8"), ("a16", "a16"))
    model.down.activations = "fp4"
    save(model, tmp_path)
    assert settings() == ("fp8", "fp4")


def test_a_compiled_model_has_the_usual_names(model, tmp_path):
    save(torch.compile(model), tmp_path)
    assert same_state(load(skeleton(), tmp_path), model)


def test_lone_layers(tmp_path):
    linear = NVFP4Linear.from_linear(nn.Linear(72, 8))
    experts = NVFP4Experts.from_floats(torch.randn(2, 32, 72), torch.randn(2, 72, 16))
    for layer in linear, experts:
        save(layer, tmp_path)
        assert same_state(load(copy.deepcopy(layer).to("meta"), tmp_path), layer)


def test_shards_and_a_config_as_windows_saves_it(model, tmp_path):
    save(model := quantize_model(nn.Sequential(nn.Linear(64, 8))), folder := tmp_path / "a" / "b")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-16")
    assert same_state(load(nn.Sequential(nn.Linear(64, 8)), folder), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("down.weight_scale"), "lacks 'down.weight_scale'"),
        (lambda tensors: tensors.pop("down.weight_scale_2"), "lacks 'down.weight_scale_2'"),
        (lambda tensors: tensors.pop("up.bias"), "lacks 'up.bias'"),
        (lambda tensors: tensors.update(more=torch.ones(1)), "no place for 'more'"),
        (lambda tensors: tensors.update({"up.bias": torch.ones(1)}), r"up.bias is float32 \[1\]"),
        (lambda tensors: tensors["down.weight_scale_2"].fill_(torch.nan), "weight_scale_2 is nan"),
    ],
)
def test_a_damaged_folder_is_refused_by_name_and_nothing_changes(model, tmp_path, change, message):
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors | {"head.weight": tensors["embed.weight"].clone()}, file)
    before = copy.deepcopy(target := Net())
    with pytest.raises(NVFP4Error, match=message):
        load(target, tmp_path)
    assert same_state(target, before)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", b"{}", "has no quantization_config"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", b"cut short", "truncated"),
        ("non_persistent.tensors", None, "positions is on the meta device"),
    ],
)
def test_a_missing_or_foreign_file_is_refused(model, tmp_path, file, content, message):
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_bytes(content)
    with pytest.raises(NVFP4Error, match=message):
        load(skeleton(), tmp_path)


def test_another_model_is_refused(model, tmp_path):
    with pytest.raises(NVFP4Error, match=r"up\.weight .* 80 x 64 matrix"):
        load(Net(width=80), tmp_path)
    (hooked := Net()).up.register_forward_hook(print)
    with pytest.raises(NVFP4Error, match=r"up\.weight .* hooks"):
        load(hooked, tmp_path)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_saving_replaces_no_other_model(tmp_path, file):
    (tmp_path / file).write_text("{}")
    with pytest.raises(NVFP4Error, match="another model"):
        save(Net(), tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(file, "{}")]


def test_saving_replaces_no_checkpoint_of_the_tools(tmp_path):
    shutil.copytree(DATA / "format_v1", tmp_path, dirs_exist_ok=True)
    with pytest.raises(NVFP4Error, match="another model"):
        save(Net(), tmp_path)


def test_what_a_file_cannot_hold_is_refused_by_name(tmp_path):
    (model := Net()).register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    with pytest.raises(NVFP4Error, match=r"phases is torch\.complex128"):
        save(model, tmp_path)
    with pytest.raises(NVFP4Error, match=r"embed\.weight is on the meta device"):
        save(skeleton(), tmp_path)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    def wrapped():
        first, second = mlp()
        blocks = torch.compile(mlp(), backend="eager"), checkpoint_wrapper(first), second
        return nn.DataParallel(nn.Sequential(*blocks))

    model, x = quantize_model(wrapped()), torch.randn(2, 64)
    names = [name for name, _ in model.named_modules()]
    save(model, tmp_path)
    for make in lambda: nn.Sequential(mlp(), *mlp()), wrapped:
        assert torch.equal((loaded := load(skeleton(make), tmp_path))(x), model(x))
    assert [n for n, _ in loaded.named_modules()] == [n for n, _ in model.named_modules()] == names


def test_extra_state_and_lazy_conjugates_come_back(tmp_path):
    class Stateful(nn.Sequential):
        def __init__(self):
            super().__init__(*mlp())
            self.settings = None
            self.register_buffer("phases", torch.randn(3, dtype=torch.complex64).conj())

        def get_extra_state(self):
            return self.settings

        def set_extra_state(self, state):
            self.settings = state

    (model := Stateful()).settings = {"gain": 2.5, "names": ["a"]}
    save(quantize_model(model), tmp_path)
    loaded = load(skeleton(Stateful), tmp_path)
    assert loaded.settings == model.settings
    assert torch.equal(loaded.phases, model.phases)
    model.settings = {1: "a key that JSON would change"}
    with pytest.raises(NVFP4Error, match="_extra_state is neither"):
        save(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m[1], "bias", m[0].bias), r"ties 1\.bias to 0\.bias, but they differ"),
        (lambda m: m.add_module("1", m[0]), r"ties 1\.\w+ to 0\.\w+, but they differ"),
        (lambda m: setattr(m, "steps", [m[0]]), "steps holds it too"),
        (lambda m: m.add_module("0", torch.compile(m[0])), r"torch\.compile holds it too"),
        (lambda m: setattr(m, "tables", [torch.ones(2, device="meta")]), "tables is on the meta"),
    ],
)
def test_a_skeleton_that_would_compute_something_else_is_refused(tmp_path, change, message):
    save(quantize_model(mlp()), tmp_path)
    change(model := skeleton(mlp))
    with pytest.raises(NVFP4Error, match=message):
        load(model, tmp_path)


@pytest.mark.parametrize("make", [Net, lambda: skeleton().to_empty(device="cpu")])
def test_tensors_outside_the_state_dict_replace_random_or_empty_ones(model, tmp_path, make):
    assert torch.equal(load(make(), tmp_path)(TOKENS), model(TOKENS))
