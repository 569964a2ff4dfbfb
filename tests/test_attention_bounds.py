"""The bound on attention logits, against the logits of each model's own forward pass on optimized inputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_spectral import SpectralController, TrueNormAuditCallback, audit, register_attention
from lightning_spectral.functional.bounds.attention import HeadWeights, bound_logits, estimate_logits
from lightning_spectral.operators import Attention, Normalization
from lightning_spectral.recipes import CharTransformer
from tests.attention_cases import (
    CASES,
    HEAD_COUNT,
    LENGTH,
    WIDTH,
    compute_encoder_bounds,
    create_encoder,
    create_hugging_face_model,
    create_vit,
    maximize_logits,
    randomize_,
)
from tests.training import Regression, create_loader, create_trainer


def get_head_bounds(model):
    report = audit(model, ks=[1]).attention
    assert not report.left_out
    return torch.tensor(list(report.head_bounds.values()), dtype=torch.float64)


def create_controller(model, **options):
    return SpectralController(model, torch.optim.SGD(model.parameters(), 0.1), max_attention_logit=2.0, **options)


@pytest.mark.parametrize("name", CASES)
def test_bound_is_valid_and_near_the_optimized_logits(name):
    create, run = CASES[name]
    model = randomize_(create())
    ratios = maximize_logits(model, run) / get_head_bounds(model)
    assert ratios.max() <= 1 + 1e-5
    assert ratios[0].mean() > 0.7


def test_bound_is_attained_without_biases_and_rotations():
    model = randomize_(create_encoder(bias=False))
    ratios = maximize_logits(model, step_count=80) / get_head_bounds(model)
    assert ratios[0].min() > 0.97 and ratios.max() <= 1 + 1e-5


@pytest.mark.parametrize(("model_type", "factor"), [("llama", 1.0), ("gemma", 1.0), ("llama", 1.5)])
def test_rotary_bound_is_attained_where_queries_equal_keys(model_type, factor):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attention_factor": factor}
    model = randomize_(create_hugging_face_model(model_type, rope_parameters=rope))
    attention = model.layers[0].self_attn
    attention.q_proj.weight.data = attention.k_proj.weight.data.view(2, 1, 4, WIDTH).repeat(1, 2, 1, 1).flatten(0, 2)
    ratios = maximize_logits(model, CASES[model_type].run, 80) / get_head_bounds(model)
    assert ratios[0].min() > 0.97 and ratios.max() <= 1 + 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_bound_equals_the_formula_by_svd(dtype, scale):
    model = randomize_(create_encoder()).to(dtype)
    model[0].self_attn.in_proj_weight.data *= scale
    ratios = get_head_bounds(model) / compute_encoder_bounds(model.state_dict())
    assert 1 <= ratios.min() <= ratios.max() < 1 + 1e-6


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("rank", [0, 1, 64])
def test_estimate_is_near_the_bound(rotary, rank):
    def create_heads():
        weight = torch.randn(1, 8, 64, rank) @ torch.randn(1, 8, rank, 96)
        return HeadWeights(weight, torch.randn(1, 8, 64, 1), torch.randn(1, 96), torch.randn(1, 96), True)

    heads = create_heads(), create_heads()
    upcast = (HeadWeights(*(tensor.double() for tensor in head[:4]), True) for head in heads)
    ratios = estimate_logits(*heads, rotary) / bound_logits(*upcast, rotary)
    assert 0.99 < ratios.min() <= ratios.max() < 1.001


class OwnBlock(nn.Module):
    """A parameter-free RMSNorm, and one fused projection with a key head for every two query heads."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 2 * WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(F.rms_norm(x, [WIDTH])).unflatten(-1, (-1, 4)).transpose(1, 2).split([4, 2, 2], 1)
        return x + F.scaled_dot_product_attention(*heads, scale=0.7, enable_gqa=True).transpose(1, 2).flatten(2)


def test_registered_attention_is_bounded_and_limited():
    class Block(OwnBlock):
        pass

    model = nn.Sequential(Block(), Block())
    with pytest.raises(ValueError, match=r"'0', '1' cannot be controlled.*register_attention"):
        create_controller(model)
    rows = {"query_rows": slice(16), "key_rows": slice(16, 24)}
    register_attention(Block, lambda x: [Attention(Normalization(), x.qkv, x.qkv, 4, 0.7, rotary=False, **rows)])
    values = model[0].qkv.weight[24:].clone()
    assert list(create_controller(model).attention_bounds) == ["0", "1"]
    assert 0.97 * 2 < maximize_logits(model, step_count=80).max() <= 2
    assert torch.equal(model[0].qkv.weight[24:], values)


def test_recipe_transformer_is_registered():
    model = randomize_(CharTransformer(WIDTH, heads=HEAD_COUNT))
    ratios = maximize_logits(model, lambda model, x: model.blocks(x)) / get_head_bounds(model)
    assert ratios.max() <= 1 and ratios[0].mean() > 0.8


def test_subclass_that_replaces_forward_needs_registration():
    class Block(nn.TransformerEncoderLayer):
        def _sa_block(self, *args, **kwargs):
            return super()._sa_block(*args, **kwargs)

    model = Block(WIDTH, HEAD_COUNT, 8, norm_first=True)
    with pytest.raises(
        ValueError, match=r"'self_attn'.*replaces TransformerEncoderLayer._sa_block.*register_attention"
    ):
        create_controller(model)
    register_attention(Block)
    assert list(create_controller(model).attention_bounds) == ["self_attn"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head_size": 3}, "not groups of heads of size 3"),
        ({"key_rows": slice(8, 16)}, "rows overlap"),
        ({"norm": nn.LayerNorm(5)}, "different widths"),
        ({"norm": nn.Identity()}, "Identity, which is not a known LayerNorm"),
        ({"query": nn.Linear(2, 2)}, "outside the model"),
        ({"query_rows": slice(0, 16, 2)}, "slice without a step"),
        ({"scale": -1.0}, "scale"),
    ],
)
def test_invalid_description_is_refused(arguments, message):
    class Block(OwnBlock):
        pass

    block = Block()
    defaults = {"query": block.qkv, "key": block.qkv, "query_rows": slice(16), "key_rows": slice(16, 24)}
    register_attention(Block, lambda _: [Attention(**{"norm": Normalization(), "head_size": 4} | defaults | arguments)])
    with pytest.raises((ValueError, TypeError), match=message):
        create_controller(block)


def create_lora_model():
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj"]), CASES["llama"].create())


def create_prefix_model():
    import peft

    config = peft.PrefixTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    return peft.get_peft_model(CASES["llama"].create(), config).requires_grad_()


def create_weight_norm_model():
    model = CASES["llama"].create()
    nn.utils.parametrizations.weight_norm(model.layers[0].self_attn.k_proj)
    return model


def create_sequence_norm_model():
    model = create_encoder()
    model[0].norm1 = nn.LayerNorm((4, WIDTH), elementwise_affine=False)
    return model


def create_tied_model():
    model = create_encoder()
    model[1].self_attn = model[0].self_attn
    return model


@pytest.mark.parametrize(
    ("create", "name", "reason"),
    [
        (lambda: create_encoder(norm_first=False), "0.self_attn", "post-norm"),
        (lambda: nn.TransformerDecoderLayer(WIDTH, 2, 8, norm_first=True), "multihead_attn", "cross-attention"),
        (lambda: create_hugging_face_model("gpt2", add_cross_attention=True), "h.0.crossattention", "cross-attention"),
        (lambda: create_hugging_face_model("qwen3"), "layers.0.self_attn", "QK-norm"),
        (lambda: create_vit(qk_norm=True), "blocks.0.attn", "QK-norm"),
        (lambda: create_hugging_face_model("bert"), "encoder.layer.0.attention.self", "not part of a known"),
        (lambda: nn.Sequential(nn.MultiheadAttention(WIDTH, 2)), "0", "not part of a known"),
        (create_lora_model, "layers.0.self_attn", "peft adapter"),
        (create_weight_norm_model, "layers.0.self_attn", "computed"),
        (create_sequence_norm_model, "0.self_attn", "not one token"),
        (create_prefix_model, "base_model.layers.0.self_attn", "prefix tuning"),
        (create_tied_model, "0.self_attn", "shares a projection"),
    ],
)
def test_attention_without_a_bound_is_named(create, name, reason):
    model = create()
    with pytest.raises(ValueError, match=f"'{name}'.*{reason}.*exclude="):
        create_controller(model)
    report = audit(model, ks=[1])
    assert reason in report.attention.left_out[name] and name not in report.attention.bounds
    assert reason in repr(report) and "max_attention_logit_bound" not in report.scalars()


def test_excluded_cross_attention_leaves_self_attention_limited():
    model = nn.TransformerDecoderLayer(WIDTH, 2, 8, norm_first=True)
    assert list(create_controller(model, exclude="multihead_attn").attention_bounds) == ["self_attn"]


def test_audit_reports_nan_for_the_layer_with_a_non_finite_gain():
    model = create_encoder()
    model[1].norm1.weight.data[0] = math.inf
    report = audit(model)
    assert [math.isnan(bound) for bound in report.attention.bounds.values()] == [False, True]
    assert math.isnan(report.scalars()["max_attention_logit_bound"]) and "logit bound" in repr(report)


def test_audit_callback_logs_each_bound():
    model, trainer = Regression(create_encoder()), create_trainer(TrueNormAuditCallback())
    trainer.fit(model, create_loader((LENGTH, WIDTH), (LENGTH, WIDTH), 2))
    expected, logged = compute_encoder_bounds(model.state_dict()).amax(1).tolist(), trainer.callback_metrics
    assert [logged[f"audit/net.{index}.self_attn/attention_logit_bound"] for index in (0, 1)] == pytest.approx(expected)
    assert logged["audit/max_attention_logit_bound"] == pytest.approx(max(expected))


def test_activation_checkpointing_keeps_the_names_and_bounds():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    expected = audit(model := CASES["llama"].create()).attention
    model.gradient_checkpointing_enable()
    model.layers[0].self_attn = checkpoint_wrapper(model.layers[0].self_attn)
    model.layers[1] = checkpoint_wrapper(model.layers[1])
    assert audit(model).attention == expected


def test_benchmark_prints_a_row_for_each_arm(capsys):
    from benchmarks import attention

    attention.main(["study", "--text", __file__, "--steps", "2", "--seeds", "1"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(attention.ARMS)
