"""Cap assignment to layers, and the errors and summary that report it."""

import collections
import copy

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn.utils import parametrizations

from lightning_spectral import KroneckerLinear, MomentSharpCallback, spectral_bound
from tests.test_layers import (
    MODES,
    FunctionModel,
    Unfreezing,
    create_language_model,
    create_two_layers,
    scale_parameters,
)
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)

# The clip targets 0.98 of the cap, or 0.97 where a convolution's windows overlap. "initial" compensates for that.
MATRIX_HEADROOM, CONVOLUTION_HEADROOM = 1 / 0.98, 1 / 0.97


def create_sequential(**modules):
    return nn.Sequential(collections.OrderedDict(modules))


def create_encoder_and_head():
    body = create_sequential(fc1=nn.Linear(12, 8), norm=nn.LayerNorm(8), fc2=nn.Linear(8, 8))
    return scale_parameters(create_sequential(body=body, head=nn.Linear(8, 6)), 10)


def run_fit(net, callback, *others, shapes=((12,), (6,)), module=Regression, lr=0.05, resume=None, **settings):
    trainer = create_trainer(callback, *others, **settings)
    trainer.fit(module(net, lr), create_loader(*shapes), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    ("max_norm", "fc1", "fc2", "head"),
    [
        ({"net.head": 4.0, "*": 2.0}, 2, 2, 4),
        ({"*": 2, "net.head": 4}, 2, 2, 4),
        ({"net.body": 1, "net.body.fc2": 3, "*": 2}, 1, 3, 2),
        ({"net.body.fc[0-9]": 1, "net.body.fc2": 3, "*head": 2}, 1, 3, 2),
        ({"net.body.fc2*": 1, "net.body.fc2": 3, "*": 2}, 2, 3, 2),
        ({"*fc*": 1, "*c2*": 3, "*": 2}, 1, 1, 2),
    ],
)
def test_most_specific_pattern_sets_cap(max_norm, fc1, fc2, head):
    net, callback = create_encoder_and_head(), MomentSharpCallback(max_norm)
    run_fit(net, callback, max_steps=2, lr=1e-3)
    assert callback.caps == {"net.body.fc1": fc1, "net.body.fc2": fc2, "net.head": head}
    for name, cap in callback.caps.items():
        assert 0.95 * cap < compute_matrix_norm(net.get_submodule(name.removeprefix("net.")).weight) <= cap


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_packed_projections_can_have_different_caps(mode):
    net = FunctionModel(lambda n, x: n.core(x, x, x)[0], core=scale_parameters(nn.MultiheadAttention(6, 2), 10))
    run_fit(net, MomentSharpCallback({"*.q_proj": 0.5, "*.v_proj": 3, "*": 1}, mode), shapes=((6,), (6,)), lr=1e-3)
    for matrix, cap in zip(net.core.in_proj_weight.chunk(3), (0.5, 1, 3), strict=True):
        assert 0.7 * cap < compute_matrix_norm(matrix) <= cap


@pytest.mark.parametrize(
    ("max_norm", "cap"),
    [({"net.head": 3, "*": 2}, 3), ({"net.table": 3, "*": 2}, 3), ({"net.head": 3, "net.table": 4}, 3)],
)
def test_tied_weight_gets_min_matching_cap(max_norm, cap):
    net = create_language_model()
    run_fit(net, MomentSharpCallback(max_norm, include="*"), shapes=((4,), (4, 40)), max_steps=1, lr=1e-3)
    assert 0.95 * cap < compute_matrix_norm(net.head.weight) <= cap


@pytest.mark.parametrize(
    "max_norm", [0, -1, float("nan"), float("inf"), True, None, "2", "Initial", {}, {0: 1}, {"*": 0}]
)
def test_invalid_max_norm_raises_in_constructor(max_norm):
    with pytest.raises(ValueError, match="max_norm"):
        MomentSharpCallback(max_norm)


@pytest.mark.filterwarnings("error:The weights that the failed fit")
def test_selection_errors_are_aggregated_and_weights_unchanged():
    net = create_sequential(
        fine=scale_parameters(nn.Linear(12, 6), 10),
        first=parametrizations.weight_norm(nn.Linear(6, 6)),
        second=parametrizations.weight_norm(nn.Linear(6, 6)),
        third=parametrizations.orthogonal(nn.Linear(6, 6)),
        norm=nn.LayerNorm(6),
        tables=create_sequential(words=nn.Embedding(3, 6)),
        cell=nn.GRUCell(6, 6),
        spared=nn.Linear(6, 6),
    )
    caps = {"net.fi*": 1, "net.second": 1, "net.third": 1, "*.reset": 1, "net.fien": 1, "net.spared": 1, "*.words": 1}
    include = ["net.fi*", "net.s*", "net.third", "net.norm", "net.tables", "net.cell", "nte.cell"]
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match="cannot act on this Regression") as error:
        run_fit(net, MomentSharpCallback(caps, include=include, exclude=["net.spared", "net.nrom"]))
    expected = [
        "`include` pattern 'nte.cell' matches no layer. Nearest names: 'net.cell'",
        "`exclude` pattern 'net.nrom' matches no layer. Nearest names: 'net.norm'",
        "`include` pattern 'net.norm' matches no supported layer",
        "Name an embedding itself, as in 'net.tables.words'",
        "`max_norm` pattern 'net.fien' matches no layer. Nearest names: 'net.fine'",
        "'net.spared.weight', which is left out (excluded)",
        "'net.tables.words.weight', which is left out (embeddings count only when `include` names them)",
        "Add a cap for ['net.cell.weight_ih.update', 'net.cell.weight_ih.new']",
        "Add a cap for ['net.cell.weight_hh.update', 'net.cell.weight_hh.new']",
        "exclude=['net.first', 'net.second']",
        "exclude=['net.third']",
    ]
    assert [text for text in expected if text not in str(error.value)] == []
    assert len(str(error.value).splitlines()) == 1 + len(expected)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_unmatched_pattern_raises_and_leaves_weights_unchanged():
    before = copy.deepcopy((net := create_two_layers()).state_dict())
    with pytest.raises(ValueError, match="matches no layer"):
        run_fit(net, MomentSharpCallback({"*": 0.1, "head": 1}))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_cap_on_unselected_tied_layer_error_names_selected_layer():
    with pytest.raises(ValueError, match=r"it is tied to 'net\.head'"):
        run_fit(create_language_model(), MomentSharpCallback({"net.table": 1, "*": 2}))


def test_frozen_computed_weight_raises_only_after_unfreezing(capsys):
    net = create_two_layers()
    parametrizations.weight_norm(net[0]).requires_grad_(False)
    steps = BatchEndRecorder(lambda model: None)
    with pytest.raises(ValueError, match=r"exclude=\['net.0'\]"):
        run_fit(net, MomentSharpCallback(1), steps, module=Unfreezing)
    assert len(steps.values) == 2
    assert "not trained, and cannot be controlled: net.0" in capsys.readouterr().out


def create_mixed_layers():
    convolutions = nn.Conv2d(2, 4, 3, 1, 1, padding_mode="reflect"), nn.Conv2d(4, 4, 3, 2, 1, groups=4)
    return nn.Sequential(*convolutions, nn.Flatten(), KroneckerLinear(16, 36, 2), nn.Linear(36, 6))


class FirstWeightsRecorder(Regression):
    def training_step(self, batch):
        self.first_weights = getattr(self, "first_weights", None) or copy.deepcopy(self.net.state_dict())
        return super().training_step(batch)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_initial_keeps_starting_weights_and_enforces_their_norms(mode, precision, capsys):
    net = create_mixed_layers().to(torch.bfloat16 if precision == "bf16-true" else torch.float32)
    start, callback, model = copy.deepcopy(net), MomentSharpCallback("initial", mode), FirstWeightsRecorder(net, 0.05)
    data = create_loader((2, 4, 4))
    create_trainer(callback, precision=precision, num_sanity_val_steps=1, limit_val_batches=1).fit(model, data, data)
    torch.testing.assert_close(model.first_weights, start.state_dict(), rtol=0, atol=0)
    assert "over the cap" not in capsys.readouterr().out
    for index, shape in ((0, (2, 4, 4)), (1, (4, 4, 4)), (3, (16,)), (4, (36,))):
        cap = callback.caps[f"net.{index}"]
        headroom = CONVOLUTION_HEADROOM if index < 2 else MATRIX_HEADROOM
        assert cap == pytest.approx(headroom * spectral_bound(start[index]).item(), rel=0.002)
        assert compute_jacobian_norm(start[index], shape) <= cap
        assert mode == "penalty" or compute_jacobian_norm(net[index], shape) <= cap


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("initialize", [lambda weight: weight, nn.init.orthogonal_], ids=["default", "orthogonal"])
def test_initial_leaves_weights_bit_identical_at_zero_lr(mode, precision, initialize):
    net = nn.Sequential(*create_mixed_layers()[:4], nn.Linear(36, 200), nn.Linear(200, 300), nn.Linear(300, 6))
    for layer in (net[0], net[4], net[5]):
        initialize(layer.weight)
    start = copy.deepcopy(net.to(torch.bfloat16 if precision == "bf16-true" else torch.float32).state_dict())
    for _ in range(2):
        callback = MomentSharpCallback("initial", mode, certify_every=5)
        run_fit(net, callback, shapes=((2, 4, 4), (6,)), lr=0, max_epochs=3, precision=precision)
    torch.testing.assert_close(net.state_dict(), start, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
@pytest.mark.parametrize("lr", [1e-7, 1e-4, 1e-3, 1e-2, 1e-1])
def test_initial_displacement_is_at_most_uncapped_displacement(mode, lr):
    class Linearized(Regression):
        """Its gradient is constant, so the optimizer takes the same steps with and without a cap."""

        def training_step(self, batch):
            return -sum((p * start[name].sign()).sum() for name, p in self.net.named_parameters())

    start = copy.deepcopy((uncapped := create_mixed_layers()).state_dict())
    capped = copy.deepcopy(uncapped)
    create_trainer(max_epochs=2).fit(Linearized(uncapped, lr), create_loader())
    run_fit(capped, MomentSharpCallback("initial", mode, certify_every=3), module=Linearized, lr=lr, max_epochs=2)
    for name, value in start.items():
        assert (capped.get_parameter(name) - value).norm() <= (uncapped.get_parameter(name) - value).norm(), name


class ShrinkingRegression(Regression):
    """Scales its weights by 0.3 in the last batch of the first epoch."""

    def on_train_batch_start(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (0, 7):
            scale_parameters(self.net, 0.3)


@pytest.mark.parametrize("mode", MODES)
def test_initial_caps_are_restored_on_resume(mode, tmp_path):
    first, second = MomentSharpCallback("initial", mode), MomentSharpCallback({"*": "initial"}, mode, certify_every=7)
    run_fit(create_two_layers(), first, module=ShrinkingRegression).save_checkpoint(tmp_path / "last.ckpt")
    run_fit(scale_parameters(create_two_layers()), second, resume=tmp_path / "last.ckpt", max_epochs=2)
    assert second.caps == first.caps


def test_reused_callback_recomputes_initial_caps():
    callback = MomentSharpCallback("initial")
    run_fit(create_two_layers(), callback, max_steps=1)
    start = compute_matrix_norm((net := scale_parameters(create_two_layers()))[0].weight)
    run_fit(net, callback, max_steps=1)
    assert callback.caps["net.0"] == pytest.approx(MATRIX_HEADROOM * start, rel=0.002)


class StagedFinetuning(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net[0])

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.net[0], optimizer, initial_denom_lr=0.1)


class HeadOnlyOptimizer(Regression):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[1].parameters(), self.lr)


@pytest.mark.parametrize("module", [Unfreezing, HeadOnlyOptimizer])
def test_initial_measures_unfrozen_layer_before_first_update(module):
    net, callback = create_two_layers(), MomentSharpCallback("initial")
    start = net[0].requires_grad_(False).weight.clone()
    run_fit(net, callback, *[StagedFinetuning()] * (module is HeadOnlyOptimizer), module=module, lr=0.5, max_epochs=2)
    assert not torch.equal(net[0].weight, start)
    assert (
        compute_matrix_norm(net[0].weight)
        <= callback.caps["net.0"]
        <= 1.002 * MATRIX_HEADROOM * compute_matrix_norm(start)
    )


def test_initial_measures_lazy_layer_before_first_update(capsys):
    net, callback, initial_norms = nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(6)), MomentSharpCallback("initial"), []
    net[1].register_forward_hook(lambda layer, *_: initial_norms.append(compute_matrix_norm(layer.weight)))
    run_fit(net, callback, lr=0.5)
    assert compute_matrix_norm(net[1].weight) <= callback.caps["net.1"]
    assert initial_norms[0] <= callback.caps["net.1"] <= 1.002 * MATRIX_HEADROOM * initial_norms[0]
    assert "taken up once they have weights: net.0, net.1" in capsys.readouterr().out


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("index", [0, 1, 3, 4])
def test_initial_gives_zero_initialized_layer_cap_of_one(index, mode, capsys):
    net, callback = create_mixed_layers(), MomentSharpCallback("initial", mode)
    next(net[index].parameters()).data.zero_()
    run_fit(net, callback, shapes=((2, 4, 4), (6,)))
    assert callback.caps[f"net.{index}"] == 1
    assert 0.1 < spectral_bound(net[index]) <= (10 if mode == "penalty" else 1.02)
    assert f"zero at the start, so capped at 1: net.{index}\n" in capsys.readouterr().out


def test_zero_initialized_layer_keeps_cap_on_resume(tmp_path):
    net, resumed = create_two_layers(), MomentSharpCallback("initial")
    nn.init.zeros_(net[1].weight)
    run_fit(net, MomentSharpCallback("initial"), lr=1e-3).save_checkpoint(tmp_path / "last.ckpt")
    run_fit(create_two_layers(), resumed, resume=tmp_path / "last.ckpt", max_epochs=2)
    assert resumed.caps["net.1"] == 1


def test_summary_lists_every_trained_weight(capsys):
    linears = {name: nn.Linear(6, 6) for name in ("over", "under", "frozen", "skipped", "uncapped")}
    net = FunctionModel(lambda n, x: n.over(x), **linears, norm=nn.LayerNorm(6), table=nn.Embedding(3, 6))
    net.still, net.under.gain = nn.LayerNorm(6).requires_grad_(False), nn.Parameter(torch.ones(6))
    net.over.weight.data = 3 * torch.eye(6)
    net.frozen.requires_grad_(False)
    caps = {"net.over": 2, "net.under": 5, "*.frozen": 1, "*ver": 9}
    run_fit(net, MomentSharpCallback(caps, exclude="*.skipped"), shapes=((6,), (6,)), max_steps=1)
    assert capsys.readouterr().out.splitlines() == [
        f"MomentSharpCallback (clip, max_norm={caps}) controls 2 layers: net.over, net.under",
        "  over the cap at the start (bound / cap): net.over 1.5x",
        "  `max_norm` patterns that longer ones overrule everywhere: '*ver'",
        "  left alone until they are trained: net.frozen",
        "  not controlled (not part of the operator of a Linear): net.under.gain",
        "  not controlled (excluded): net.skipped.weight",
        "  not controlled (LayerNorm is not a supported layer): net.norm.weight",
        "  not controlled (embeddings count only when `include` names them): net.table.weight",
        "  not controlled (no pattern of `max_norm` matches): net.uncapped",
        "MomentSharpCallback leaves these layers unchanged until they get a gradient: net.under",
    ]


def test_summary_groups_repeated_layers(capsys):
    blocks = nn.Sequential(*(create_sequential(fc=nn.Linear(6, 6), norm=nn.LayerNorm(6)) for _ in range(40)))
    for index, block in enumerate(blocks):
        block.fc.weight.data = (index + 0.5) * torch.eye(6)
    run_fit(create_sequential(stem=nn.Linear(12, 6), blocks=blocks), MomentSharpCallback(10), max_steps=1)
    first, over, norms = capsys.readouterr().out.splitlines()
    assert first.endswith("controls 41 layers: net.stem, net.blocks.#.fc (40)")
    assert "cap): net.blocks.39.fc 3.95x, net.blocks.38.fc 3.85x" in over
    assert over.endswith("and 22 more")
    assert norms.endswith("net.blocks.#.norm.weight (40)")
