import pytest
import torch
import transformers
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.support.cases import CASES, edit_json, refusal
from tests.support.models import IDS, bare_state, book_model, gpt2, needs_recent_libraries, saved

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
OTHERS = {
    "BERT": lambda: transformers.BertModel(transformers.BertConfig(**SMALL, num_hidden_layers=1)),
    "Llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, num_hidden_layers=1)
    ),
    "GPT-Neo": lambda: transformers.GPTNeoForCausalLM(
        transformers.GPTNeoConfig(
            vocab_size=64,
            hidden_size=16,
            num_heads=2,
            num_layers=1,
            attention_types=[[["global"], 1]],
        )
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_are_refused_by_name(name, tmp_path, out):
    model = OTHERS[name]()
    model.save_pretrained(tmp_path / "folder")
    assert name in refusal(tmp_path / "folder", out)
    assert name in refusal(saved(model.state_dict(), tmp_path / "bare" / "weights.pt"), out)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "gpt_bigcode"}, "gpt_bigcode"),
        ({"auto_map": {"AutoModel": "x.Y"}}, "custom"),
    ],
)
def test_a_config_can_show_that_gpt2s_names_hide_another_model(change, said, tmp_path, out):
    gpt2().save_pretrained(tmp_path / "in")
    edit_json(tmp_path / "in" / "config.json", **change)
    assert said in refusal(tmp_path / "in", out)


@pytest.mark.parametrize(
    ("added", "removed", "said"),
    [
        ("transformer.h.0.attn.rotary_emb.inv_freq", None, "rotary"),
        (None, "transformer.wpe.weight", "rotary"),
        ("transformer.h.0.mlp.c_fc2.weight", None, "gated MLP"),
        (None, "ln_", "RMSNorm"),
    ],
)
def test_forks_that_do_not_fold_are_refused_by_name(added, removed, said, tmp_path, out):
    state, options = bare_state("mingpt")
    if removed == "ln_":
        state = {k: v for k, v in state.items() if not ("ln_" in k and k.endswith("bias"))}
    state.pop(removed, None)
    state |= {added: torch.ones(4)} if added else {}
    assert said in refusal(saved(state, tmp_path / "model.pt"), out, **options)


@pytest.mark.parametrize(
    ("name", "start", "said"),
    [
        ("model.gguf", b"GGUF\x03\0\0\0", "a GGUF file"),
        ("ggml-model.bin", b"lmgg\x51\xc4\0\0", "a GGML file"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "an ONNX model"),
        ("model.onnx", b"\x08\x0e\x3a\x03\x12\x01g", "an ONNX model"),
    ],
)
def test_other_containers_are_refused_by_name(name, start, said, tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(start + bytes(600))
    for source in (tmp_path / "in", tmp_path / "in" / name):
        message = refusal(source, out)
        assert said in message and "truncated" not in message


@pytest.mark.xdist_group("tensorflow")
def test_tensorflows_other_files_are_refused_by_name(tmp_path, out):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.weight = tf.Variable([1.0])
    tf.saved_model.save(module, str(tmp_path / "saved"))
    for name, version in (("model/wte", 1), ("newslm/embeddings/word_embed", 2)):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.get_variable(name, [8, 4]).initializer)
            (tmp_path / f"v{version}").mkdir()
            tf.compat.v1.train.Saver(write_version=version).save(
                session, f"{tmp_path}/v{version}/model.ckpt"
            )
    for source, said in (
        *((f"saved/{name}", "SavedModel") for name in ("", "saved_model.pb", "variables")),
        *((f"v1/{name}", "V1 checkpoint") for name in ("", "model.ckpt", "checkpoint")),
        ("v2", "Grover"),
    ):
        message = refusal(tmp_path / source, out)
        assert said in message and "truncated" not in message and "--rename" not in message


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["encoder.transformer.0.self_attn.linear_layers.0.weight"], "UER"),
        (["model.wte.weight", "model.wte.scales"], "quantised MLX"),
        (["v_head.summary.weight"], "adapter_model"),
    ],
)
def test_other_models_are_refused_by_their_keys(keys, said, tmp_path, out):
    state = dict.fromkeys(keys, torch.ones(2, 2, dtype=torch.int32))
    message = refusal(saved(state, tmp_path / "w.pt"), out)
    assert said in message and "--rename" not in message


def test_a_forks_own_settings_can_show_that_it_is_no_gpt2(tmp_path, out):
    tree = torch.load(CASES["nanogpt-bias"].folder / "ckpt.pt")
    tree["model_args"]["norm"] = "rmsnorm"
    assert "rmsnorm" in refusal(saved(tree, tmp_path / "ckpt.pt"), out)


def test_a_state_dict_that_two_trainers_could_have_written_is_not_guessed_at(tmp_path, out):
    path = saved(bare_state("build-nanogpt")[0], tmp_path / "bare.pt")
    assert "--format nanogpt or --format build-nanogpt" in refusal(path, out, n_head=2)
    CASES["build-nanogpt"].assert_loads_from(path, n_head=2, activation="gelu_new")


def test_the_wrong_orientation_cannot_be_forced(out):
    assert "shapes" in refusal(CASES["hf-trainer-lightning"].source, out, format="nanogpt")


def test_home_made_names_are_explained_and_can_be_renamed(tmp_path, out):
    model = book_model()
    state = {
        k.replace("trf_blocks", "layers").replace("norm1", "pre"): v
        for k, v in model.state_dict().items()
    }
    path = saved(state | {"steps.seen": torch.ones(1)}, tmp_path / "mine.pt")
    message = refusal(path, out)
    assert all(part in message for part in ("nearest is scratch", "layers.0.pre.scale", "--rename"))

    rules = ["^layers=trf_blocks", r"(?<=\d\.)pre(?=\.)=norm1", r"^steps\.seen$="]
    loaded = hf_gpt2_port.load(path, rename=rules, n_head=4, activation="gelu_new")
    assert torch.allclose(loaded(IDS).logits, model(IDS), atol=1e-5)
    assert "steps.seen" in str(hf_gpt2_port.inspect(path, rename=rules).dropped)


@pytest.mark.parametrize(
    ("rule", "said"),
    [("abc", "form"), ("(=x", "valid"), (r"a=\3", "valid"), (r"\.1\.=.0.", "both")],
)
def test_a_bad_rename_is_explained(rule, said, out):
    assert said in refusal(CASES["mingpt"].source, out, rename=[rule])


def test_gpt2s_tokenizer_is_assumed_only_for_its_own_size_and_is_listed(tmp_path, out):
    path = saved(book_model(vocab_size=50304, emb_dim=4).state_dict(), tmp_path / "model.pth")
    report = hf_gpt2_port.convert(path, out, n_head=2)
    assert "GPT-2's tokenizer" in report.assumptions[0]
    assert AutoTokenizer.from_pretrained(out).eos_token_id == 50256
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert generation.suppress_tokens == list(range(50257, 50304))
    other = saved(book_model(vocab_size=50260, emb_dim=4).state_dict(), tmp_path / "other.pth")
    assert "tokenizer" not in str(hf_gpt2_port.inspect(other, n_head=2).assumptions)


def test_padding_never_earns_gpt2s_tokenizer(tmp_path, out):
    state, options = bare_state("transformer-lm")
    assert (
        hf_gpt2_port.convert(saved(state, tmp_path / "model.pt"), out, **options).tokenizer is None
    )
    (out / "tokenizer_config.json").unlink()
    (out / "conversion.json").unlink()
    assert hf_gpt2_port.convert(out, tmp_path / "again").tokenizer is None


@needs_recent_libraries
def test_offline_the_weights_still_convert(out, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    report = hf_gpt2_port.convert(CASES["llmc-fp32"].source, out)
    assert report.tokenizer is None
    assert "hf:openai-community/gpt2" in str(report) and "--tokenizer" in str(report)
