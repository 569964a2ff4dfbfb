import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from lightning_spectral.nn import KroneckerLinear, kroneckerize
from lightning_spectral.nn.patterns import describe_unmatched, matches, parse_patterns, strip_wrapper_names


def create_mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 10))


def make_representable(layer, transposed=False):
    shape = layer.weight.shape
    weight = KroneckerLinear(*(shape if transposed else shape[::-1]), 2).to_dense().detach()
    layer.weight.data.copy_(weight.T if transposed else weight)


def test_from_linear_recovers_kronecker_sum_and_preserves_attributes():
    linear = nn.Linear(768, 192, dtype=torch.float64).eval()
    make_representable(linear)
    linear.weight.requires_grad_(False)
    state = torch.get_rng_state()
    layer = KroneckerLinear.from_linear(linear, 2)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(layer.to_dense(), linear.weight, rtol=0, atol=1e-7)
    assert torch.equal(layer.bias, linear.bias)
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    assert [p.requires_grad for p in layer.parameters()] == [False, False, True]
    assert not layer.training


@pytest.mark.parametrize("fill", [nn.init.zeros_, nn.init.eye_])
@pytest.mark.parametrize("shapes", [None, ((32, 64), (2, 1))])
def test_redundant_summands_receive_gradients(fill, shapes):
    linear = nn.Linear(64, 64)
    fill(linear.weight)
    layer = KroneckerLinear.from_linear(linear, 4, factor_shapes=shapes)
    assert_close(layer.to_dense(), linear.weight)
    (layer(torch.randn(8, 64)) * torch.randn(8, 64)).sum().backward()
    assert (layer.A.grad.flatten(1).norm(dim=1) > 1e-2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_report_gives_true_counts_and_errors(dtype):
    model = create_mlp().to(dtype)
    before = copy.deepcopy(model)
    report = kroneckerize(model, "*", 3, exclude="4", factor_shapes={"2": ((8, 12), (12, 8))})
    assert list(report) == ["0", "2"]
    assert (model[2].A.shape, model[2].A.dtype, type(model[4])) == ((3, 8, 12), dtype, nn.Linear)
    assert (report["2"].dense_parameters, report["2"].parameters) == (96 * 97, 3 * 192 + 96)
    error = (model[0].to_dense() - before[0].weight).float().norm() / before[0].weight.float().norm()
    assert report["0"].relative_error == pytest.approx(error.item(), rel=1e-2)


def test_checkpoint_loads_into_model_converted_on_meta_device(tmp_path):
    model, x = create_mlp(), torch.randn(3, 64)
    kroneckerize(model, ["0", "2"])
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with torch.device("meta"):
        fresh = create_mlp()
    assert math.isnan(kroneckerize(fresh, ["0", "2"])["0"].relative_error)
    fresh.load_state_dict(torch.load(tmp_path / "model.pt"), assign=True)
    assert torch.equal(fresh(x), model(x))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", ["training", "fast path", "hooked"])
def test_transformer_encoder_output_is_unchanged(mode):
    block = nn.TransformerEncoderLayer(64, 4, 512, dropout=0.0, batch_first=True)
    for linear in (block.linear1, block.linear2, block.self_attn.out_proj):
        make_representable(linear)
    dense = nn.TransformerEncoder(block, 2).train(mode == "training")
    model = copy.deepcopy(dense)
    assert len(kroneckerize(model, "*", 2)) == 6
    if mode == "hooked":
        model.layers[0].linear1.register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(mode == "training"):
        y = model(x, src_key_padding_mask=padding)
        assert_close(y, dense(x, src_key_padding_mask=padding))
    if mode == "training":
        (y * torch.randn_like(y)).sum().backward()
        assert model.layers[0].self_attn.out_proj.A.grad.any()


@pytest.mark.slow
def test_hugging_face_model_output_is_unchanged():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=128))
    tokens = torch.randint(50, (2, 7))
    for model, pattern, count in ((gpt2, "transformer.h.*", 4), (bert, "bert.encoder.*", 6)):
        with pytest.raises(ValueError, match="shares its weight with"):
            kroneckerize(model, "*")
        for name, module in model.named_modules():
            if matches(name, [pattern]) and type(module).__name__ in ("Linear", "Conv1D"):
                make_representable(module, transposed=model is gpt2)
        expected = model.eval()(tokens).logits
        assert len(kroneckerize(model, pattern, 2)) == count
        assert_close(model(tokens).logits, expected)


def test_conv1d_is_read_transposed():
    class Conv1D(nn.Module):
        __module__ = "transformers.pytorch_utils"

        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(torch.empty(64, 192)), nn.Parameter(torch.randn(192))

        def forward(self, x):
            return x @ self.weight + self.bias

    model, x = nn.Sequential(Conv1D()), torch.randn(3, 64)
    make_representable(model[0], transposed=True)
    expected = model(x)
    assert kroneckerize(model, "0", 2)["0"].relative_error < 1e-6
    assert_close(model(x), expected)


def test_ties_among_converted_layers_are_kept():
    shared, tied = nn.Linear(64, 64), nn.Linear(64, 64)
    tied.weight = shared.weight
    model = nn.Sequential(shared, tied, shared)
    assert list(kroneckerize(model, ["1", "2"])) == ["0", "1"]
    assert model[0] is model[2]
    assert (model[0].A is model[1].A) and (model[0].B is model[1].B)
    assert model[1].bias is tied.bias


def test_compiled_model_is_matched_by_its_plain_names():
    model = create_mlp()
    assert list(kroneckerize(torch.compile(model, backend="eager"), "2")) == ["2"]
    assert isinstance(model[2], KroneckerLinear)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def tie_to_embedding(model):
    model.embedding = nn.Embedding(96, 96)
    model.embedding.weight = model[2].weight


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (tie_to_embedding, "'2' shares its weight with 'embedding.weight'"),
        (lambda model: parametrizations.spectral_norm(model[2]), "'2' computes its weight"),
        (lambda model: prune.l1_unstructured(model[2], "weight", 0.5), "'2' computes its weight"),
        (lambda model: model[2].register_forward_hook(print), "'2' has hooks"),
        (lambda model: model.set_submodule("2", Doubled(96, 96)), r"'2' \(Doubled\) has its own forward"),
        (lambda model: model[2].weight.data.fill_(torch.inf), "'2' has a weight that holds NaN or infinity"),
    ],
)
def test_unsupported_layer_aborts_conversion(corrupt, message):
    model = create_mlp()
    corrupt(model)
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        kroneckerize(model, ["0", "2"])
    assert list(model.modules()) == modules
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": ["0", "22"]}, "'22' matches no layer. Nearest names: '2'"),
        ({"include": "1"}, "Only nn.Linear and Conv1D"),
        ({"include": []}, "no layer to convert"),
        ({"include": "0", "exclude": "*"}, "no layer to convert"),
        ({"include": "0", "summands": 0}, "`summands`"),
        ({"include": "0", "factor_shapes": {"2": ((8, 12), (12, 8))}}, "`factor_shapes` pattern '2'"),
        ({"include": "[02]", "factor_shapes": {"*": ((8, 8), (12, 8))}}, "'2': `factor_shapes` must be"),
    ],
)
def test_invalid_arguments_leave_model_unchanged(arguments, message):
    model = create_mlp()
    modules = list(model.modules())
    with pytest.raises(ValueError, match=message):
        kroneckerize(model, **arguments)
    assert list(model.modules()) == modules


def test_warning_names_layer_and_precedes_replacement():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(97, 1))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"'1': .* saves nothing"):
        kroneckerize(model, "*")
    assert all(type(layer) is nn.Linear for layer in model)


def test_errors_for_root_lazy_and_non_dense_layers():
    with pytest.raises(ValueError, match="from_linear"):
        kroneckerize(nn.Linear(4, 4), "*")
    with pytest.raises(ValueError, match="run one forward pass"):
        kroneckerize(nn.Sequential(nn.LazyLinear(4)), "*")
    with pytest.raises(ValueError, match="is a Conv1d, not an"):
        KroneckerLinear.from_linear(nn.Conv1d(4, 4, 1))


def test_patterns():
    assert [parse_patterns(value, "include") for value in (None, "a*", ["a", "b"])] == [(), ("a*",), ("a", "b")]
    with pytest.raises(TypeError, match="`exclude` takes"):
        parse_patterns([0], "exclude")
    assert matches("heads[0]", ["heads[0]"]) and matches("a.b.c", ["a.*"]) and not matches("fc", ["FC"])
    assert describe_unmatched(["enc.*"], ["enc.fc"], "include") == []
    assert "Write 'enc.*'" in describe_unmatched(["enc"], ["enc.fc"], "include")[0]
    assert strip_wrapper_names("_orig_mod.block._checkpoint_wrapped_module.fc") == "block.fc"


@pytest.mark.parametrize("extra", [nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1)), nn.Dropout()])
def test_layer_with_extra_members_raises(extra):
    model = nn.Sequential(nn.Linear(64, 64))
    model[0].gain = extra
    with pytest.raises(ValueError, match="'0' also holds gain, which would be lost"):
        kroneckerize(model, "0")


def test_result_says_when_the_weight_is_discarded():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data = torch.kron(torch.randn(8, 8), torch.randn(8, 8))
    report = kroneckerize(model, "*")
    assert "LoKr" in str(report["0"])
    assert report["1"].advice is None
