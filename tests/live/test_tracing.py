"""What tracing keeps, what it says, and the habits of real modules that it must survive."""

import dataclasses
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2LMHeadModel

import hf_gpt2_port
from hf_gpt2_port import MissingSettingError, VerificationError
from tests.support.cases import refusal
from tests.support.home_made import HomeMade
from tests.support.models import IDS, gpt2, randomised

ONE = IDS[:1] % 50


class Around(nn.Module):
    """Hides a model's names, and runs `forward(self, ids)` in its place."""

    def __init__(self, inner, forward=lambda self, ids: self.inner(ids), **attributes):
        super().__init__()
        self.inner, self.function = inner, forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, ids):
        return self.function(self, ids)


class FromTorchLayers(nn.Module):
    """With no limit of its own, and a mask of zeros and minus infinity."""

    def __init__(self, kind=nn.TransformerEncoderLayer, **options):
        super().__init__()
        self.tokens, self.norm, self.head = (
            nn.Embedding(50, 16),
            nn.LayerNorm(16),
            nn.Linear(16, 50),
        )
        options = {"batch_first": True, "norm_first": True} | options
        self.layers = nn.ModuleList(kind(16, 4, 32, **options) for _ in range(2))

    def mask(self, length):
        return nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, ids):
        length = ids.shape[1]
        x = self.tokens(ids) + torch.sin(torch.arange(length)[:, None] / torch.arange(1, 17))
        for layer in self.layers:
            is_decoder = isinstance(layer, nn.TransformerDecoderLayer)
            x = layer(x, *[torch.zeros_like(x)] * is_decoder, self.mask(length))
        return self.head(self.norm(x))


def assert_same(module, converted, ids=ONE):
    with torch.no_grad():
        assert torch.allclose(converted(ids).logits, module.eval()(ids), atol=1e-4)


def renamed(stock):
    """The same arithmetic and tensors, under names that no table knows."""
    body = stock.transformer
    blocks = nn.ModuleDict({f"b{'abc'[n]}": block for n, block in enumerate(body.h)})
    for block in body.h:
        block.attn.config._attn_implementation = "sdpa"

    def forward(self, ids):
        x = self.a(ids) + self.b.weight[: ids.shape[1]]
        for block in self.inner.values():
            x = block(x)
            x = x[0] if isinstance(x, tuple) else x  # as in older releases
        return self.c(x) @ self.a.weight.T

    return Around(blocks, forward, a=body.wte, b=body.wpe, c=body.ln_f)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"scale_attn_by_inverse_layer_idx": True}], ids=str)
def test_plain_copies_stay_bit_for_bit(dtype, settings, out):
    stock = gpt2(**settings).to(dtype)
    report = hf_gpt2_port.convert(renamed(stock), out)
    stored = load_file(out / "model.safetensors")
    assert report.format == "traced" and stored.keys() == dict(stock.named_parameters()).keys()
    for name, tensor in stock.named_parameters():
        assert stored[name].dtype == dtype and torch.equal(stored[name], tensor), name
    assert len(report.steps) == 2 and report.model["tied"]


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"attention": "per head"}, "stacked the heads"),
        ({"attention": "grouped"}, "several heads share"),
        ({"attention": "narrow"}, "to 4 heads of 6 channels"),
        ({"scale": "width"}, "attention scale of 0.102062"),
        ({"embedding_scale": 4.5}, "factor of 4.5 on the embeddings"),
        ({"head": "scaled"}, "factor of 0.333333 on the logits"),
        ({"block": "halved"}, "factor of 0.5 on attention's output"),
        ({"block": "no mlp"}, "empty layers"),
        ({"positions": "sinusoids"}, "sinusoids"),
        ({"positions": "none"}, "adds no positions"),
        ({"norm": "unbiased"}, "unbiased"),
        ({"linear": "lora"}, "LoRA"),
        ({"head": "biased"}, "head's bias"),
        ({"projection": "none"}, "no output projection"),
    ],
    ids=str,
)
def test_the_summary_names_each_fold_and_no_other(choices, words):
    _, fold, *rest = hf_gpt2_port.inspect(HomeMade(**choices)).steps
    assert words in fold and all("tied" in step for step in rest)


def test_folds_of_half_precision_are_kept_in_float32(out):
    module = HomeMade(scale="width", mask="add", sizes=(50, 16, 24, 3)).bfloat16()
    hf_gpt2_port.convert(module, out)
    dtypes = {name: tensor.dtype for name, tensor in load_file(out / "model.safetensors").items()}
    assert dtypes["transformer.h.0.attn.c_attn.weight"] == torch.float32
    assert dtypes["transformer.h.0.mlp.c_fc.weight"] == torch.bfloat16
    assert_same(module.float(), GPT2LMHeadModel.from_pretrained(out, dtype=torch.float32))


def test_weights_that_do_nothing_are_listed():
    module = Around(
        gpt2(),
        lambda self, ids: (self.inner(ids).logits, self.value.weight.T),
        value=nn.Linear(16, 1),
    )
    assert hf_gpt2_port.inspect(module).dropped == [
        "weights that the logits do not depend on: value.weight, value.bias"
    ]


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_torchs_own_layers_with_no_limit(kind, out):
    module = randomised(FromTorchLayers(kind))
    with pytest.raises(MissingSettingError, match="context="):
        hf_gpt2_port.convert(module, out)
    assert hf_gpt2_port.convert(module, out, context=40).model["n_positions"] == 40
    assert_same(module, GPT2LMHeadModel.from_pretrained(out))
    assert hf_gpt2_port.verify(module, out).verification["module_log_prob_error"] < 1e-4


def test_the_usual_faults_with_torchs_layers(out):
    assert "post-norm" in refusal(FromTorchLayers(norm_first=False), out)
    module = FromTorchLayers()
    module.mask = lambda length: torch.ones(length, length).triu(1)  # is added, so hides nothing
    message = refusal(module, out)
    assert "not causal: a position sees later ones, in layers.0.self_attn" in message
    assert "bug in the model" in message


def test_a_context_may_be_shortened_but_not_lengthened(out):
    assert hf_gpt2_port.load(gpt2(), context=8).config.n_positions == 8
    assert "takes no input of that length" in refusal(HomeMade(), out, context=17)


def test_the_context_is_the_shorter_of_the_table_and_the_mask():
    module = HomeMade(sizes=(50, 40, 24, 4))
    attention = module["blocks"][0]["attend"]
    attention.past = attention.past[:19, :19]
    assert hf_gpt2_port.inspect(module).model["n_positions"] == 19


def test_a_module_that_crops_its_input():
    module = Around(HomeMade(), lambda self, ids: self.inner(ids[:, -16:]))
    assert hf_gpt2_port.inspect(module).model["n_positions"] == 16


def test_a_module_that_takes_only_its_full_context():
    module = Around(HomeMade(), lambda self, ids: self.inner(ids.view(1, 16)))
    assert_same(module.inner, hf_gpt2_port.load(module))


def test_what_depends_on_the_length_is_refused(out):
    module = Around(HomeMade(), lambda self, ids: self.inner(ids) / ids.shape[1])
    assert "depends on the input's length" in refusal(module, out)


def test_a_look_at_later_tokens_outside_attention_is_refused(out):
    module = Around(HomeMade(), lambda self, ids: self.inner(ids).roll(-1, 1))
    assert "not causal" in refusal(module, out)


def test_a_padding_mask_is_avoided_and_stated():
    def forward(self, ids):
        return self.inner(ids, attention_mask=(ids != 5).long()).logits

    module = Around(gpt2(), forward)
    assert "the id 5 specially" in hf_gpt2_port.inspect(module).limits[0]
    checking = Around(HomeMade(), lambda self, ids: (self.inner(ids), (ids == 5).sum()))
    assert not hf_gpt2_port.inspect(checking).limits


def test_call_serves_a_forward_that_needs_more(out):
    module = HomeMade().eval()
    plain, module.forward = module.forward, lambda ids, mask: plain(ids * mask)
    assert "call=lambda" in refusal(module, out)
    converted = hf_gpt2_port.load(module, call=lambda module, ids: module(ids, 1))
    assert torch.allclose(converted(ONE).logits, plain(ONE), atol=1e-4)


def test_a_factor_that_sampling_leaves_out_is_kept_and_stated():
    module = HomeMade().eval()
    plain = module.forward
    module.forward = lambda ids, targets=None: (
        plain(ids)[:, -1:] if targets is None else plain(ids) / 4
    )
    assert "given targets" in hf_gpt2_port.inspect(module).limits[0]
    assert torch.allclose(hf_gpt2_port.load(module)(ONE).logits, plain(ONE) / 4, atol=1e-4)
    sampling = hf_gpt2_port.load(module, call=lambda module, ids: module(ids))
    assert torch.allclose(sampling(ONE).logits, plain(ONE), atol=1e-4)


def test_a_module_without_its_head_is_refused(out):
    module = renamed(gpt2())
    module.function = lambda self, ids, run=module.function: (run(self, ids), None)[0][..., :3]
    assert "returns 3 numbers" in refusal(module, out)


@dataclasses.dataclass
class Result:
    scores: torch.Tensor


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, ids: self.inner(ids.to("cuda")) + torch.zeros(1, device="cuda:1"),
        lambda self, ids: self.inner(ids.cuda()).half(),
        lambda self, ids: self.inner(ids).maximum(torch.full((), torch.finfo(torch.double).min)),
        lambda self, ids: Result(self.inner(ids)),
        lambda self, ids: self.inner(ids[None] if ids.ndim == 1 else None)[0],
        lambda self, ids: self.inner(ids) if torch.rand([]) < 2 else None,
        lambda self, ids: nn.DataParallel(self.inner)(ids),
        torch.inference_mode()(lambda self, ids: self.inner(ids)),
        torch.autocast("cpu")(lambda self, ids: self.inner(ids)),
    ],
    ids=[
        "device",
        "casts",
        "finfo",
        "dataclass",
        "no batch",
        "rand",
        "parallel",
        "inference",
        "autocast",
    ],
)
def test_habits_that_change_nothing(forward):
    module = Around(HomeMade(attention="sdpa"), forward, lock=threading.Lock())
    state = torch.get_rng_state()
    assert_same(module.inner, hf_gpt2_port.load(module))
    assert torch.equal(state, torch.get_rng_state())


def test_blocks_that_share_their_weights(out):
    module = HomeMade(linear="conv1d")
    module["blocks"][1] = module["blocks"][0]
    hf_gpt2_port.convert(module, out)
    assert_same(module, GPT2LMHeadModel.from_pretrained(out))


class MergesOnEval(Around):
    def train(self, mode=True):
        if not mode and not self.is_merged:
            self.inner["head"].data += self.update
            self.is_merged = True
        return super().train(mode)


def test_nothing_that_a_run_writes_stays_in_the_module():
    def forward(self, ids):
        self.steps += 1
        self.maps.append(ids)
        self.cache[: ids.shape[1]] = self.inner(ids)[0]
        return self.cache[None, : ids.shape[1]]

    module = MergesOnEval(HomeMade(), forward, is_merged=False, update=0.1 * torch.eye(50, 24))
    module.maps, module.steps, module.cache = [], torch.tensor(0), torch.zeros(16, 50)
    head = module.inner["head"].clone()
    converted = hf_gpt2_port.load(module)
    assert (module.maps, module.steps, module.is_merged, module.training) == ([], 0, False, True)
    assert torch.equal(module.inner["head"], head) and not module.cache.any()
    assert_same(module, converted)


def test_every_operation_takes_any_module(out, tmp_path):
    module = HomeMade(attention="per head", sizes=(50, 16, 24, 4), scale="width")
    hf_gpt2_port.convert(module, out)
    assert hf_gpt2_port.verify(module, out).verification["module_error"] < 1e-12
    with pytest.raises(VerificationError, match="c_attn"):
        hf_gpt2_port.verify(HomeMade(attention="per head"), out)
    stock = gpt2()
    hf_gpt2_port.export(renamed(stock), tmp_path / "run", to="scratch")
    assert torch.equal(hf_gpt2_port.load(tmp_path / "run")(IDS).logits, stock(IDS).logits)
