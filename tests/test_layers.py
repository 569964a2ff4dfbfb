"""Every kind of layer through a real Trainer, measured by its own forward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback, audit, register_layer
from lightning_spectral.operators import Convolution, Dense, Weight
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

MODES = ("clip", "rescale", "penalty")
CAP = 0.5


class FunctionModel(nn.Module):
    """A model that calls ``run(self, x)`` on the modules it is given."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.run(self, x)


def fit(net, shape, callback, *others, dtype=torch.float32, outputs=None, module=Regression, **settings):
    outputs = outputs or copy.deepcopy(net)(torch.zeros(1, *shape, dtype=dtype)).shape[1:]
    model = module(net, lr=0.05)
    create_trainer(callback, *others, **settings).fit(model, create_loader(shape, outputs, dtype=dtype))
    return model


def create_capped_callback(mode, **options):
    # With 8 probes, 8 steps of a penalty reduce all of an LSTM's norms by a tenth for only about half of all seeds.
    return MomentSharpCallback(CAP, mode, alpha=100, probes=256 if mode == "penalty" else 8, **options)


def assert_controlled(mode, before, after):
    """A cap holds without excessive shrinking. A penalty guarantees no cap, but must reduce each norm."""
    assert before.keys() == after.keys()
    for name in before:
        assert before[name] > 1.5 * CAP, name
        assert 0.2 * CAP < after[name] <= (0.9 * before[name] if mode == "penalty" else CAP), name


def scale_parameters(layer, scale=4):
    for parameter in layer.parameters():
        parameter.data *= scale
    return layer


def to_channels_last(layer):
    return layer.to(memory_format=torch.channels_last if layer.weight.ndim == 4 else torch.channels_last_3d)


def transpose_in_memory(layer):
    layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
    return layer


class ManuallyPaddedConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1 + x.shape[-1] % 2, 1, 1)), self.weight, self.bias, self.stride)


class CausalConv(nn.Conv1d):
    def forward(self, x):
        return super().forward(x)[..., : -self.padding[0]]


class MatmulLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.to(x.dtype).T + self.bias


class Conv1D(nn.Module):
    """A mock of Hugging Face's class, which is recognized by its qualified name."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(5, 7))

    def forward(self, x):
        return x @ self.weight


COMPLEX = {"dtype": torch.complex64}
LAYERS = {
    "conv1d, dilated": (lambda: nn.Conv1d(3, 4, 4, 2, 3, 3), (3, 21)),
    "conv1d, stride past the kernel": (lambda: nn.Conv1d(3, 4, 2, 3), (3, 11)),
    "conv2d, same, even kernel": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same"), (2, 7, 7)),
    "conv2d, depthwise": (lambda: nn.Conv2d(3, 6, 3, 2, 1, groups=3), (3, 7, 7)),
    "conv2d, pointwise": (lambda: nn.Conv2d(6, 4, 1, 2, groups=2), (6, 3, 3)),
    "conv3d, channels last": (lambda: to_channels_last(nn.Conv3d(2, 2, (2, 1, 3), (1, 2, 1))), (2, 4, 3, 6)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2, dilation=2), (4, 9)),
    "transposed 2d, channels last": (lambda: to_channels_last(nn.ConvTranspose2d(3, 2, 4, 2, 1)), (3, 5, 5)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 3, 2, (2, 1, 2), output_padding=(1, 0, 0)), (2, 2, 4, 2)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, 2, 1, padding_mode="circular"), (2, 5, 5)),
    "reflect": (lambda: nn.Conv2d(2, 3, 3, 1, 1, padding_mode="reflect"), (2, 3, 3)),
    "replicate": (lambda: nn.Conv1d(2, 3, 5, 1, 2, padding_mode="replicate"), (2, 4)),
    "complex linear": (lambda: nn.Linear(40, 36, **COMPLEX), (40,)),
    "complex conv, channels last": (lambda: to_channels_last(nn.Conv2d(2, 3, 3, (2, 1), 1, **COMPLEX)), (2, 6, 6)),
    "complex transposed": (lambda: nn.ConvTranspose1d(2, 4, 3, 2, groups=2, **COMPLEX), (2, 9)),
    "complex kronecker": (lambda: KroneckerLinear(24, 20, 2, **COMPLEX), (24,)),
    "kronecker": (lambda: KroneckerLinear(24, 20, 2), (24,)),
    "linear, transposed in memory": (lambda: transpose_in_memory(nn.Linear(5, 7)), (5,)),
    "hugging face": (Conv1D, (5,)),
    "one output": (lambda: nn.Linear(5, 1), (5,)),
    "subclass that pads": (lambda: ManuallyPaddedConv(2, 3, 3, 2), (2, 7, 7)),
    "subclass that crops": (lambda: CausalConv(2, 3, 3, padding=2), (2, 9)),
    "subclass with matmul": (lambda: MatmulLinear(5, 4), (5,)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", LAYERS)
def test_each_layer_type_is_controlled_by_its_operator_norm(kind, mode):
    create_layer, shape = LAYERS[kind]
    layer = scale_parameters(create_layer(), 2 if "kronecker" in kind else 4)
    layouts = [(name, id(p), p.dtype, p.stride()) for name, p in layer.named_parameters()]
    before, callback = compute_jacobian_norm(layer, shape), create_capped_callback(mode)
    assert audit(layer).layers[0].bound >= before
    fit(layer, shape, callback, dtype=layouts[0][2])
    after = compute_jacobian_norm(layer, shape)
    assert_controlled(mode, {kind: before}, {kind: after})
    assert mode == "penalty" or after <= callback.bounds["net"] <= CAP
    assert [(name, id(p), p.dtype, p.stride()) for name, p in layer.named_parameters()] == layouts


def compute_attention_norms(layer):
    separate = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    matrices = [*(separate if layer.in_proj_weight is None else layer.in_proj_weight.chunk(3)), layer.out_proj.weight]
    return {f"{part}_proj": compute_matrix_norm(m) for part, m in zip(("q", "k", "v", "out"), matrices, strict=True)}


def compute_gate_norms(layer):
    gates = {"LSTM": ("input", "forget", "cell", "output"), "GRU": ("reset", "update", "new"), "RNN": ("",)}
    norms = {}
    for name, weight in layer.named_parameters():
        if name.startswith("weight"):
            parts = ("",) if "_hr" in name else gates[type(layer).__name__.removesuffix("Cell")]
            for gate, matrix in zip(parts, weight.chunk(len(parts)), strict=True):
                norms[f"{name}.{gate}".rstrip(".")] = compute_matrix_norm(matrix)
    return norms


def get_first_output(net, x):
    return net.core(x)[0]


PACKED = {
    "attention": (lambda: nn.MultiheadAttention(6, 2, batch_first=True), lambda n, x: n.core(x, x, x)[0]),
    "cross attention": (
        lambda: nn.MultiheadAttention(6, 2, kdim=4, vdim=5, add_bias_kv=True, batch_first=True),
        lambda n, x: n.core(x, x[..., :4], x[..., :5])[0],
    ),
    "rnn": (lambda: nn.RNN(6, 5, batch_first=True), get_first_output),
    "gru": (lambda: nn.GRU(6, 5, 2, bias=False, batch_first=True), get_first_output),
    "lstm": (lambda: nn.LSTM(6, 5, bidirectional=True, proj_size=3, batch_first=True), get_first_output),
    "rnn cell": (lambda: nn.RNNCell(6, 5), lambda n, x: n.core(x[:, 0], n.core(x[:, 1]))),
    "gru cell": (lambda: nn.GRUCell(6, 5), lambda n, x: n.core(x[:, 0], n.core(x[:, 1]))),
    "lstm cell": (lambda: nn.LSTMCell(6, 5), lambda n, x: n.core(x[:, 0], n.core(x[:, 1]))[0]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", PACKED)
def test_each_projection_and_gate_is_its_own_operator(kind, mode):
    create_layer, run = PACKED[kind]
    net, compute_norms = (
        FunctionModel(run, core=scale_parameters(create_layer())),
        compute_attention_norms if "attention" in kind else compute_gate_norms,
    )
    before, callback = compute_norms(net.core), create_capped_callback(mode)
    assert {row.name: row.norm for row in audit(net.core).layers} == pytest.approx(before)
    fit(net, (3, 6), callback)
    assert_controlled(mode, before, compute_norms(net.core))
    assert callback.caps == {f"net.core.{name}": CAP for name in before}
    if mode == "clip":  # A cap on the packed weight would leave each block well under it.
        assert min(compute_norms(net.core).values()) > 0.9 * CAP
    if isinstance(net.core, nn.RNNBase):
        reloaded, x = create_layer(), torch.randn(2, 3, 6)
        reloaded.load_state_dict(net.core.state_dict())
        net.core.flatten_parameters()
        assert torch.equal(net(x), reloaded(x)[0])


def to_tokens(x):
    return (x.abs() * 5).long() % 40


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_included_embedding_is_controlled_and_keeps_padding_row(kind, mode):
    net = FunctionModel(
        lambda n, x: n.head(n.table(to_tokens(x))), table=kind(40, 24, padding_idx=0), head=nn.Linear(24, 2)
    )
    before = compute_matrix_norm(net.table.weight)
    fit(net, (4,), unnamed := create_capped_callback(mode))
    assert list(unnamed.caps) == ["net.head"]
    assert compute_matrix_norm(net.table.weight) > 0.8 * before
    fit(net, (4,), create_capped_callback(mode, include="net.table"))
    assert_controlled(mode, {"table": before}, {"table": compute_matrix_norm(net.table.weight)})
    assert net.table.weight[0].abs().max() < 1e-6


def create_language_model():
    net = FunctionModel(
        lambda n, x: n.head(n.table(to_tokens(x))), table=nn.Embedding(40, 6), head=nn.Linear(6, 40, bias=False)
    )
    net.head.weight = net.table.weight
    return net


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("include", [None, "*"])
def test_tied_head_is_controlled_once_and_stays_tied(include, mode, capsys):
    net, callback = create_language_model(), create_capped_callback(mode, include=include)
    before = compute_jacobian_norm(net.head, (6,))
    fit(net, (4,), callback)
    assert net.head.weight is net.table.weight
    assert list(callback.caps) == ["net.table" if include else "net.head"]
    assert_controlled(mode, {"head": before}, {"head": compute_jacobian_norm(net.head, (6,))})
    assert "tied, so handled as one: net." in capsys.readouterr().out


@pytest.mark.parametrize(("excluded", "other"), [("table", "head"), ("head", "table")])
def test_excluding_one_use_excludes_tied_weight_and_reports_it(excluded, other, capsys):
    net, callback = create_language_model(), create_capped_callback("clip", include="*", exclude=f"net.{excluded}")
    net.extra = nn.Linear(40, 40)
    net.register_forward_hook(lambda _, inputs, output: net.extra(output))
    fit(net, (4,), callback)
    assert list(callback.caps) == ["net.extra"]
    assert compute_matrix_norm(net.head.weight) > 5
    assert f"(shares a weight with the excluded 'net.{excluded}'): net.{other}.weight" in capsys.readouterr().out


@pytest.mark.parametrize("mode", MODES)
def test_module_registered_twice_is_controlled_once(mode):
    once = scale_parameters(nn.Linear(5, 5))
    twice = copy.deepcopy(once)
    fit(FunctionModel(lambda n, x: n.a(n.a(x)), a=once), (5,), create_capped_callback(mode))
    fit(FunctionModel(lambda n, x: n.b(n.a(x)), a=twice, b=twice), (5,), create_capped_callback(mode))
    assert torch.equal(once.weight, twice.weight)


@pytest.mark.parametrize("mode", MODES)
def test_kernel_shared_across_strides_is_capped_for_every_use(mode):
    uses = {
        "a": nn.Conv1d(2, 2, 6, 3),
        "b": nn.ConvTranspose1d(2, 2, 6, 2),
        "c": nn.Conv1d(2, 2, 6, 1, 2, 1, 1, True, "reflect"),
    }
    for layer in uses.values():
        layer.weight = uses["a"].weight
    uses["a"].weight.data.abs_().mul_(4)
    before = {name: compute_jacobian_norm(layer, (2, 24)) for name, layer in uses.items()}
    fit(FunctionModel(lambda n, x: n.c(n.b(n.a(x))), **uses), (2, 24), create_capped_callback(mode))
    after = {name: compute_jacobian_norm(layer, (2, 24)) for name, layer in uses.items()}
    assert_controlled(mode, {"largest": max(before.values())}, {"largest": max(after.values())})


def test_weight_of_two_operators_is_audited_twice_and_rejected():
    plain, grouped = nn.Conv1d(2, 4, 1), nn.Conv1d(4, 4, 1, groups=2)
    first, second = KroneckerLinear(16, 16, 2), KroneckerLinear(16, 16, 2)
    grouped.weight, second.A = plain.weight, first.A
    net = FunctionModel(lambda n, x: n.first(x), plain=plain, grouped=grouped, first=first, second=second)
    expected = map(compute_jacobian_norm, (plain, grouped, first, second), ((2, 1), (4, 1), (16,), (16,)), strict=True)
    assert [row.norm for row in audit(net).layers] == pytest.approx(list(expected))
    with pytest.raises(ValueError, match="shares a weight with") as error:
        fit(net, (16,), create_capped_callback("clip"))
    assert all(f"exclude=['net.{name}']" in str(error.value) for name, _ in net.named_children())


class WeightSharingModule(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.own = weight, nn.Parameter(4 * torch.eye(16))

    def forward(self, x):
        return x @ self.weight @ self.own


@pytest.mark.parametrize("mode", MODES)
def test_weight_used_without_calling_its_layer_is_controlled(mode, capsys):
    linear, kronecker = scale_parameters(nn.Linear(16, 16)), scale_parameters(KroneckerLinear(16, 16, 2), 2)
    run = lambda n, x: n.sharing(F.linear(x, n.kronecker.weight))  # noqa: E731
    net = FunctionModel(run, linear=linear, kronecker=kronecker, sharing=WeightSharingModule(linear.weight))

    def compute_norms():
        return {
            "linear": compute_jacobian_norm(linear, (16,)),
            "kronecker": compute_jacobian_norm(kronecker, (16,)),
        }

    before = compute_norms()
    fit(net, (16,), create_capped_callback(mode))
    assert_controlled(mode, before, compute_norms())
    summary = capsys.readouterr().out
    assert "net.linear = net.sharing" in summary
    assert "not controlled (WeightSharingModule is not a supported layer): net.sharing.own" in summary


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("frozen", "free"), ["AB", "BA"])
def test_frozen_factor_is_unchanged(frozen, free, mode):
    layer = scale_parameters(KroneckerLinear(24, 20, 2), 2)
    initial, before = getattr(layer, frozen).requires_grad_(False).clone(), compute_jacobian_norm(layer, (24,))
    fit(layer, (24,), create_capped_callback(mode))
    assert torch.equal(getattr(layer, frozen), initial)
    assert_controlled(mode, {free: before}, {free: compute_jacobian_norm(layer, (24,))})


def create_two_layers():
    return scale_parameters(nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 6)))


def compute_two_norms(net):
    return {"first": compute_matrix_norm(net[0].weight), "second": compute_matrix_norm(net[1].weight)}


class Unfreezing(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(batch_idx >= 2)


@pytest.mark.parametrize("mode", MODES)
def test_frozen_layer_is_unchanged_until_unfrozen(mode):
    net = create_two_layers()
    start, before = net[0].requires_grad_(False).weight.clone(), compute_two_norms(net)
    unchanged = BatchEndRecorder(lambda model: torch.equal(model.net[0].weight, start))
    fit(net, (12,), create_capped_callback(mode), unchanged, module=Unfreezing)
    assert unchanged.values[:3] == [True, True, False]
    assert_controlled(mode, before, compute_two_norms(net))


class ConfigureModelRegression(Regression):
    def __init__(self, net, lr):
        super().__init__(nn.Identity(), lr)
        self.deferred = [net]

    def configure_model(self):
        (self.net,) = self.deferred


@pytest.mark.parametrize("mode", MODES)
def test_layers_created_in_configure_model_are_selected(mode):
    before = compute_two_norms(net := create_two_layers())
    fit(net, (12,), create_capped_callback(mode, include="net.*"), module=ConfigureModelRegression)
    assert_controlled(mode, before, compute_two_norms(net))


class LazyPaddedConv(nn.LazyConv1d):
    """Keeps its class, and so its own forward, when it gets its weight."""

    cls_to_become = None

    def reset_parameters(self):
        if not self.has_uninitialized_params():
            nn.init.normal_(self.weight)

    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


@pytest.mark.parametrize("mode", MODES)
def test_lazy_layers_are_controlled_after_initialization(mode):
    def run(callback):
        torch.manual_seed(0)
        net = nn.Sequential(LazyPaddedConv(3, 3, bias=False), nn.Flatten(), nn.LazyLinear(6))
        fit(net, (2, 6), callback, outputs=(6,))
        return {"conv": compute_jacobian_norm(net[0], (2, 6)), "linear": compute_jacobian_norm(net[2], (18,))}

    assert_controlled(mode, run(MomentSharpCallback(100, mode)), run(create_capped_callback(mode)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["model", "net", "layer"])
def test_compiled_model_keeps_layer_names(where, mode):
    net = nn.Sequential(scale_parameters(nn.Linear(12, 8)), scale_parameters(MatmulLinear(8, 6)))
    model, before, callback = (
        Regression(net, lr=0.05),
        compute_two_norms(net),
        create_capped_callback(mode, include=["net.0", "net.1"]),
    )
    if where == "model":
        model = torch.compile(model, backend="eager")
    else:
        model.net = (
            torch.compile(net, backend="eager")
            if where == "net"
            else nn.Sequential(net[0], torch.compile(net[1], backend="eager"))
        )
    create_trainer(callback).fit(model, create_loader())
    assert sorted(callback.caps) == [row.name for row in audit(model).layers] == ["net.0", "net.1"]
    assert_controlled(mode, before, compute_two_norms(net))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.left, self.right = (nn.Parameter(torch.randn(s)) for s in ((2, 2, 3), (4, 4), (8, 4)))

    def forward(self, x):
        return F.conv1d(x, self.kernel, stride=2) @ self.left @ self.right.T


register_layer(
    Mixer,
    lambda _: [Weight("kernel", Convolution((2,))), Weight("left", Dense()), Weight("right", Dense(), ("a", "b"))],
)


@pytest.mark.parametrize("mode", MODES)
def test_registered_layer_is_controlled_by_its_rule(mode):
    def compute_norms():
        kernel = compute_matrix_norm(F.conv1d(torch.eye(60).view(60, 2, 30), layer.kernel, stride=2).flatten(1))
        matrices = {"left": layer.left, "right.a": layer.right[:4], "right.b": layer.right[4:]}
        return {"kernel": kernel} | {name: compute_matrix_norm(matrix) for name, matrix in matrices.items()}

    layer, callback = Mixer(), create_capped_callback(mode)
    before = compute_norms()
    fit(layer, (2, 9), callback)
    assert sorted(callback.caps) == sorted(f"net.{name}" for name in before)
    assert_controlled(mode, before, compute_norms())


def test_untraceable_subclass_is_rejected_until_registered():
    class Outputs(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    layer = scale_parameters(Outputs(6, 5))
    with pytest.raises(ValueError, match=r"call register_layer\(Outputs\)") as error:
        fit(layer, (3, 6), create_capped_callback("clip"))
    assert str(error.value).count("register_layer") == 1
    register_layer(Outputs)
    fit(layer, (3, 6), create_capped_callback("clip"))
    assert 0.9 * CAP < max(map(compute_matrix_norm, layer.weight_hh_l0.chunk(3))) <= CAP


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, "needs a rule"),
        ([Weight("weight", Dense())], "rule must be a function"),
        (lambda _: Weight("weight", Dense()), "must return a list of Weight"),
        (lambda _: [Weight("weight", Dense)], r"such as Dense\(\)"),
        (lambda _: [Weight("weight", Convolution(2))], "must be a tuple"),
        (lambda _: [Weight("weight", Dense(), "qk")], "different names"),
        (lambda _: [Weight("wieght", Dense())], "'wieght' is not a parameter"),
        (lambda _: [Weight("weight", Convolution((1,)))], r"shape \(4, 4\)"),
        (lambda _: [Weight("weight", Dense(), ("q", "k", "v"))], "is not 3 x Dense"),
    ],
)
def test_invalid_registration_raises_descriptive_error(rule, message):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4))

    def register_and_audit():
        register_layer(Own, rule)
        audit(Own())

    with pytest.raises((TypeError, ValueError), match=message):
        register_and_audit()


def test_fit_leaves_no_hooks_on_model(tmp_path):
    net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.LazyLinear(4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    keys, attributes = list(net.state_dict()), set(vars(net[0]))
    for mode in MODES:
        fit(net, (2, 6), create_capped_callback(mode), outputs=(3, 4))
    assert (list(net.state_dict()), set(vars(net[0]))) == (keys, attributes)
    for module in net.modules():
        assert not (module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)
    torch.save(copy.deepcopy(net), tmp_path / "net.pt")
    assert b"lightning" not in (tmp_path / "net.pt").read_bytes()
    loaded, x = torch.load(tmp_path / "net.pt", weights_only=False), torch.randn(2, 2, 6)
    loaded.load_state_dict(net.state_dict(), strict=True)
    torch.testing.assert_close(torch.export.export(loaded.eval(), (x,)).module()(x), net.eval()(x))


class ReversingObjective(Regression):
    """Maximizes the mean output for two epochs, then minimizes it."""

    def training_step(self, batch):
        gain = self.net(torch.ones_like(batch[0])).mean()
        return -gain if self.current_epoch < 2 else gain

    def configure_optimizers(self):
        # Momentum would carry a layer far past a cap that only a penalty holds.
        return torch.optim.Adam(self.parameters(), self.lr, betas=(0.0, 0.9))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["one output", "conv2d, depthwise", "kronecker"])
def test_layer_at_cap_follows_reversed_objective(kind, mode):
    create_layer, shape = LAYERS[kind]
    layer, ones = scale_parameters(create_layer(), 0.3), torch.ones(1, *shape)
    layer.bias = None
    gains = BatchEndRecorder(lambda model: model(ones).mean().item())
    fit(layer, shape, MomentSharpCallback(CAP, mode, alpha=0.1), gains, module=ReversingObjective, max_epochs=5)
    assert gains.values[15] > 0.3 * CAP
    assert gains.values[-1] < -0.6 * gains.values[15]
