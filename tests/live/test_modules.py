"""A live module is converted exactly or refused, never converted wrongly."""

import json

import pytest
import torch
import transformers
from torch import nn

import hf_gpt2_port
from hf_gpt2_port import GPTModel
from hf_gpt2_port.tutorial.model import MultiHeadAttention
from tests.support.cases import CASES, refusal
from tests.support.models import BOOK_CONFIG, IDS, book_model, gpt2, randomised


class Applying(nn.Module):
    """An activation whose class gives nothing away."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Adapted(nn.Module):
    def __init__(self, linear, scale):
        super().__init__()
        self.linear, self.lora, self.factor = linear, nn.Module(), lambda: scale
        self.lora.A = nn.Parameter(0.2 * torch.randn(linear.in_features, 2))
        self.lora.B = nn.Parameter(0.2 * torch.randn(2, linear.out_features))

    def forward(self, x):
        return self.linear(x) + self.factor() * (x @ self.lora.A @ self.lora.B)


def assert_converts_exactly(model, out, logits=lambda model: model(IDS)):
    report = hf_gpt2_port.convert(model, out)
    converted = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    with torch.no_grad():
        assert torch.allclose(converted(IDS).logits, logits(model.eval().float()), atol=2e-5)
    return report


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", torch.relu),
        ("gelu", nn.functional.gelu),
        ("gelu_new", lambda x: nn.functional.gelu(x, approximate="tanh")),
    ],
)
def test_the_activation_is_measured(name, function, is_trained, out):
    model = book_model() if is_trained else GPTModel(BOOK_CONFIG)
    for block in model.trf_blocks:
        block.ff.layers[1] = Applying(function)
    report = assert_converts_exactly(model, out)
    assert (report.model["activation_function"], report.assumptions) == (name, [])


def test_the_stronger_check_is_stated(out):
    report = assert_converts_exactly(book_model(), out)
    assert "module's own forward pass" in str(report)
    assert "module's own forward pass" in (out / "README.md").read_text()
    measured = json.loads((out / "conversion.json").read_text())["verification"]
    assert measured["module_error"] < 1e-12 and measured["module_log_prob_error"] < 1e-4
    assert report.model["resid_pdrop"] == 0.1


def test_the_head_count_is_measured_where_no_attribute_shows_it(out, monkeypatch):
    model = book_model(n_heads=8)
    monkeypatch.setattr(MultiHeadAttention, "num_heads", 8, raising=False)
    for block in model.trf_blocks:
        del block.att.num_heads
    assert assert_converts_exactly(model, out).model["n_head"] == 8
    assert "running the module shows 8" in refusal(model, out.with_name("other"), n_head=2)


@pytest.mark.parametrize("scale", [1.0, 16.0, 0.37, 8 / 3])
def test_lora_is_folded_at_any_scale(scale, out):
    torch.manual_seed(0)
    model = book_model()
    for block in model.trf_blocks:
        block.att.W_value, block.ff.layers[0] = (
            Adapted(block.att.W_value, scale),
            Adapted(block.ff.layers[0], scale),
        )
    assert assert_converts_exactly(model, out).steps[1].endswith("as with LoRA")


def scale_queries(model, factor):
    for block in model.trf_blocks:
        block.att.W_query.register_forward_hook(lambda module, inputs, query: query * factor)
    return model


def test_unscaled_attention_converts_exactly(out):
    assert (
        assert_converts_exactly(scale_queries(book_model(), 2), out).model["scale_attn_weights"]
        is False
    )


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("factor", [0.5, 1.05])
def test_any_other_attention_scale_is_folded(factor, is_trained, out):
    model = book_model() if is_trained else GPTModel(BOOK_CONFIG)
    report = assert_converts_exactly(scale_queries(model, factor), out)
    assert f"folded an attention scale of {factor / 2:g} into the queries" in report.steps
    assert (report.format, report.model["resid_pdrop"]) == ("traced", 0.1)


@pytest.mark.parametrize(("context", "window"), [(128, 100), (1100, 1024)])
def test_a_window_that_shows_only_on_long_inputs_is_refused(context, window, out):
    model = book_model(context_length=context)
    attention = model.trf_blocks[0].att
    mask = attention.mask + torch.ones(context, context).tril(-window)
    attention.register_buffer("mask", mask, persistent=False)
    assert "sliding window, in trf_blocks.0.att" in refusal(model, out)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.tanh, "different activations"),
        (torch.sin, "none of gelu_new"),
        (lambda x: nn.functional.gelu(x, approximate="tanh").clamp(max=50), "clipped"),
    ],
)
def test_known_names_do_not_hide_another_activation(function, words, out):
    model = book_model()
    model.trf_blocks[1].ff.layers[1] = Applying(function)
    message = refusal(model, out)
    assert words in message and "in trf_blocks.1.ff.layers.1" in message


def test_a_module_that_returns_only_its_last_position(out):
    model = book_model()
    hook = model.register_forward_hook(lambda module, inputs, logits: (logits[:, [-1]], None))
    hf_gpt2_port.convert(model, out)
    hook.remove()
    assert torch.allclose(hf_gpt2_port.load(out)(IDS).logits, model(IDS), atol=1e-5)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "GPT2Model", "GPT2ForSequenceClassification"])
def test_transformers_own_modules(kind, out):
    model = gpt2(getattr(transformers, kind), scale_attn_by_inverse_layer_idx=True, pad_token_id=3)
    hf_gpt2_port.convert(model, out)
    assert torch.equal(type(model).from_pretrained(out)(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
def test_a_wrapped_module(wrap, out):
    model = book_model()
    assert_converts_exactly(wrap(model), out, lambda _: model(IDS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_module_is_left_as_it_was(dtype, out):
    model = book_model().to(dtype).train()
    model.trf_blocks[0].eval()
    model.register_forward_hook(lambda module, inputs, logits: setattr(module, "cache", logits))

    def snapshot():
        tensors = {k: (t.data_ptr(), t.dtype, t.tolist()) for k, t in model.state_dict().items()}
        return (
            tensors,
            [part.training for part in model.modules()],
            set(vars(model)),
            torch.get_rng_state().tolist(),
        )

    before = snapshot()
    assert hf_gpt2_port.convert(model, out).model["dtype"] == str(dtype).removeprefix("torch.")
    assert snapshot() == before


def test_a_module_that_cannot_be_run(out):
    model = book_model()
    model.forward = lambda ids, targets: None
    assert "call=lambda" in refusal(model, out)
    assert "meta device" in refusal(book_model().to("meta"), out)
    assert "no attention" in refusal(nn.Embedding(4, 4), out)


def test_a_live_classifier(out):
    model = GPTModel.from_checkpoint(CASES["scratch-classifier"].source, n_head=4)
    model.out_head = randomised(nn.Linear(32, 3))
    hf_gpt2_port.convert(model, out, labels=["a", "b", "c"])
    assert torch.allclose(hf_gpt2_port.load(out)(IDS[:1]).logits, model(IDS[:1])[:, -1], atol=1e-5)


def test_a_state_dict_in_memory_is_read_like_a_file(out):
    model = book_model()
    assert "--n-head" in refusal(model.state_dict(), out)
    whole = {"model_state_dict": model.state_dict(), "epoch": 3, "config": BOOK_CONFIG}
    report = hf_gpt2_port.convert(whole, out, n_head=4)
    assert "the trainer's code is unchanged" in report.assumptions[-1]
    assert torch.allclose(hf_gpt2_port.load(out)(IDS).logits, model(IDS), atol=1e-5)
    fork = whole | {"config": BOOK_CONFIG | {"use_rope": True}}
    assert "use_rope" in refusal(fork, out.with_name("other"), n_head=4)
