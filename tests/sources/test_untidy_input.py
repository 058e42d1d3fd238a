"""Input as people really have it gives the same model as the clean one."""

import json
import shutil
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.support.cases import ADAPTERS, CASES, cases_but, for_cases
from tests.support.models import (
    IDS,
    TORCH_FILES,
    bare_state,
    book_model,
    class_that_vanishes,
    gpt2,
    saved,
)

for_torch_cases = for_cases(*TORCH_FILES)


@pytest.mark.parametrize(
    "spelling",
    [
        "",
        "checkpoint",
        "checkpoint/run1/",
        *(
            f"checkpoint/run1/{name}"
            for name in (
                "checkpoint",
                "model-20",
                "model-20.index",
                "model-20.meta",
                "model-20.data-00000-of-00001",
            )
        ),
    ],
)
def test_any_spelling_of_a_tensorflow_run(spelling, tmp_path):
    folder = CASES["gpt2-simple"].copy(tmp_path / "in")
    (folder / "checkpoint/run1/model-20.meta").write_bytes(b"a graph")
    CASES["gpt2-simple"].assert_loads_from(f"{folder}/{spelling}")


def test_the_newest_step_wins_by_number_unless_one_is_named(tmp_path):
    case = CASES["nshepperd"]
    run = case.copy(tmp_path / "in") / "checkpoint" / "run1"

    def chosen(source):
        return hf_gpt2_port.inspect(source, n_head=4).source_files[0]["name"]

    assert chosen(run / "model-900") == "model-900.index"
    (run / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\model-900"\r\n')
    assert chosen(run) == "model-900.index"
    (run / "checkpoint").write_text('model_checkpoint_path: "/gone/model-5"')
    assert chosen(run) == "model-1000.index"
    (run / "checkpoint").unlink()
    assert chosen(run) == "model-1000.index"


def test_training_state_is_dropped_and_listed():
    dropped = str(hf_gpt2_port.inspect(CASES["openai-tf-adam"].source).dropped)
    assert "optimizer state" in dropped and "step counter" in dropped
    assert "optimizer_state_dict" in str(
        hf_gpt2_port.inspect(CASES["scratch-with-optimizer"].source).dropped
    )


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("openai-tf", "hparams.json"),
        ("transformer-lm", "params.json"),
        ("mingpt", "config.json"),
        ("hf-flax", "config.json"),
        ("hf-tf-h5", "config.json"),
        ("hf-legacy-bin", "config.json"),
    ],
)
def test_without_its_settings_it_needs_only_the_head_count(name, file, tmp_path):
    source = CASES[name].copy(tmp_path / "in")
    (tmp_path / "in" / file).unlink()
    assert list(hf_gpt2_port.inspect(source).needs) == ["--n-head"]
    CASES[name].assert_loads_from(source, n_head=4)


@for_torch_cases
@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "model.", "module._orig_mod.model."]
)
def test_keys_under_a_prefix(case, prefix, tmp_path):
    state, options = bare_state(case.name)
    case.assert_loads_from(
        saved({prefix + k: v for k, v in state.items()}, tmp_path / "w.pt"), **options
    )


@for_torch_cases
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "net"])
def test_a_state_dict_under_any_key_beside_unknown_objects(case, key, tmp_path):
    state, options = bare_state(case.name)
    with class_that_vanishes() as Thing:
        path = saved(
            {"run": Thing(), key: state, "optimizer": state, "loss": torch.ones(())},
            tmp_path / "w.pt",
        )
    case.assert_loads_from(path, **options)
    assert "vanished.Thing, not run" in str(hf_gpt2_port.inspect(path, **options).dropped)


@for_torch_cases
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_either_container_from_a_gpu_in_any_protocol(case, is_zip, protocol, tmp_path, monkeypatch):
    state, options = bare_state(case.name)
    monkeypatch.setattr("torch.serialization.location_tag", lambda storage: "cuda:3")
    with class_that_vanishes(dict) as Thing:
        path = saved(
            Thing(state),
            tmp_path / "w",
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=is_zip,
        )
    case.assert_loads_from(path, **options)


@for_torch_cases
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_compute_what_their_values_do(case, dtype, tmp_path, out):
    state, options = bare_state(case.name)
    rounded = {key: tensor.to(dtype) for key, tensor in state.items()}
    hf_gpt2_port.convert(saved(rounded, tmp_path / "a.pt"), out, **options)
    widened = saved({key: tensor.float() for key, tensor in rounded.items()}, tmp_path / "b.pt")
    logits = [
        hf_gpt2_port.load(p, **o).float()(IDS[:1]).logits[..., :72]
        for p, o in ((out, {}), (widened, options))
    ]
    assert torch.allclose(*logits, atol=2e-5)


@for_torch_cases
def test_a_state_dict_saved_as_safetensors(case, tmp_path):
    state, options = bare_state(case.name)
    save_file(
        {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()},
        tmp_path / "w",
    )
    case.assert_loads_from(tmp_path / "w", **options)


@for_torch_cases
def test_a_torch_file_that_was_zipped_again(case, tmp_path):
    state, options = bare_state(case.name)
    zipfile.ZipFile(saved(state, tmp_path / "w.pt")).extractall(tmp_path / "unzipped")
    (tmp_path / "unzipped" / ".DS_Store").write_bytes(b"\0\0\0\1")
    case.assert_loads_from(
        shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unzipped"), **options
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_pickled_module_shows_its_settings(is_zip, tmp_path):
    book = book_model()
    for block in book.trf_blocks:
        block.ff.layers[1] = torch.nn.ReLU()
    stock = gpt2(
        scale_attn_by_inverse_layer_idx=True, activation_function="gelu", layer_norm_epsilon=1e-3
    )
    stock.config._attn_implementation = "eager"  # in older releases, no other honours the scale
    for model, wanted in ((book, book(IDS)), (stock, stock(IDS).logits)):
        path = saved(model, tmp_path / "whole.pt", _use_new_zipfile_serialization=is_zip)
        assert torch.allclose(hf_gpt2_port.load(path)(IDS).logits, wanted, atol=1e-5)


@for_cases(*(name for name in TORCH_FILES if name != "transformer-lens"))  # it always has them
def test_a_model_with_no_biases_gets_zeros(case, tmp_path):
    state, options = bare_state(case.name)
    biases = [k for k, t in state.items() if t.ndim == 1 and k.endswith((".b", ".bias", ".shift"))]
    zeroed = saved(state | {key: torch.zeros_like(state[key]) for key in biases}, tmp_path / "a.pt")
    without = saved({k: t for k, t in state.items() if k not in biases}, tmp_path / "b.pt")
    options["format"] = hf_gpt2_port.inspect(zeroed, **options).format
    assert torch.equal(
        *(hf_gpt2_port.load(path, **options)(IDS[:1]).logits for path in (zeroed, without))
    )


@for_cases(
    "transformer-lm",
    "scratch-fast",
    "mingpt",
    "llmc-v1",
    "hf-flax",
    "hf-tf-h5",
    "keras-hub",
    "hf-legacy-bin",
)
@pytest.mark.parametrize("name", ["renamed.PT", "renamed.ckpt", "renamed"])
def test_contents_decide_and_not_the_name(case, name, tmp_path):
    case.copy(tmp_path / "in")
    weights = hf_gpt2_port.inspect(case.source).source_files[0]["name"]
    (tmp_path / "in" / weights).rename(tmp_path / "in" / name)
    case.assert_loads_from(tmp_path / "in" / name)
    case.assert_loads_from(tmp_path / "in")


@cases_but("megatron-v0", *ADAPTERS)  # the first is a zip already
def test_an_archive_of_the_folder(case, tmp_path):
    # Unpacking knows nothing of formats, so the cases take the kinds in turn.
    kind = ["zip", "tar", "gztar"][list(CASES).index(case.name) % 3]
    case.copy(tmp_path / "packed" / "run")
    for litter in ("__MACOSX/run/._model.pt", "run/.DS_Store", "run/._model.pt"):
        (tmp_path / "packed" / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "packed" / litter).write_bytes(b"\0\5\26\7")
    archive = shutil.make_archive(tmp_path / "archive", kind, tmp_path / "packed")
    case.assert_loads_from(archive)
    found, clean = (
        hf_gpt2_port.inspect(source, **case.options) for source in (archive, case.source)
    )
    assert found.tokenizer == clean.tokenizer


def test_a_tar_with_a_link_inside_itself(tmp_path):
    folder = CASES["transformer-lm"].copy(tmp_path / "run")
    (folder / "model.pt").rename(folder / "weights")
    (folder / "model.pt").symlink_to("weights")
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(folder, "run")
    CASES["transformer-lm"].assert_loads_from(tmp_path / "run.tar")


@for_cases(*(name for name, case in CASES.items() if any(case.folder.rglob("*.json"))))
def test_text_files_saved_on_windows(case, tmp_path, out):
    source = case.copy(tmp_path / "in")
    for path in (tmp_path / "in").rglob("*"):
        if path.is_file() and (
            path.suffix in (".json", ".txt", ".bpe") or path.name == "checkpoint"
        ):
            text = path.read_text(encoding="utf-8").rstrip("\n")
            path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    hf_gpt2_port.convert(source, out, **case.options)
    case.assert_loads_from(out, n_head=None, adapter=None)
    tokenizer = case.facts["texts"] and AutoTokenizer.from_pretrained(out)
    assert all(
        tokenizer(s["text"], verbose=False)["input_ids"] == s["ids"] for s in case.facts["texts"]
    )


def test_numbers_typed_by_hand(tmp_path):
    source = CASES["openai-tf-half"].copy(tmp_path / "in")
    (source / "hparams.json").write_text(
        json.dumps({"n_head": "4", "n_layer": 2.0, "n_vocab": None})
    )
    CASES["openai-tf-half"].assert_loads_from(source)


@for_cases()
def test_awkward_paths_and_a_read_only_folder(case, tmp_path, monkeypatch):
    folder = tmp_path / "my modèl [v2] *"
    case.copy(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(folder)
    folder.chmod(0o555)
    try:
        for spelling in (f"~/{folder.name}/", f"{tmp_path}/link/"):
            case.assert_loads_from(spelling + case.facts["input"])
    finally:
        folder.chmod(0o755)


def test_a_link_to_the_weights_finds_the_files_beside_them(tmp_path):
    (tmp_path / "latest").symlink_to(CASES["transformer-lm"].folder / "model.pt")
    assert hf_gpt2_port.inspect(tmp_path / "latest").tokenizer["origin"] == "sp.model"
    CASES["transformer-lm"].assert_loads_from(tmp_path / "latest")


def test_a_trainers_own_order_decides_within_one_run(tmp_path):
    folder = CASES["transformer-lm-pickled"].copy(tmp_path / "in")
    for name in ("model.pt", "model-prev.pt"):
        shutil.copy(CASES["transformer-lm-2019"].folder / "model.pt", folder / name)
    CASES["transformer-lm-pickled"].assert_loads_from(folder)

    for step in (900, 1000):
        gpt2(seed=step).save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    assert torch.equal(
        hf_gpt2_port.load(tmp_path / "run").lm_head.weight, gpt2(seed=1000).lm_head.weight
    )


def test_an_earlier_output_inside_the_run_is_not_taken_for_the_source(tmp_path):
    run = CASES["transformer-lm-tf"].copy(tmp_path / "in")
    for _ in range(2):
        assert hf_gpt2_port.convert(run, run / "hf", overwrite=True).format == "openai-tf"


def test_a_hub_repository_is_a_source(hub):
    case = CASES["hf-tf-h5"]
    files = {path.name: path.read_bytes() for path in case.folder.iterdir()}
    hub.put(
        "account/old",
        files
        | {"flax_model.msgpack": b"unused", "runs/mingpt.pt": CASES["mingpt"].source.read_bytes()},
    )
    case.assert_loads_from("hf:account/old")
    assert not any("flax" in path or "runs/" in path for _, path, _ in hub.requests)
    CASES["mingpt"].assert_loads_from("hf:account/old@main/runs/mingpt.pt", n_head=4)
    assert (
        hf_gpt2_port.inspect(CASES["megatron-v3"].source, tokenizer="hf:account/old").tokenizer[
            "tokens"
        ]
        == 401
    )


def test_a_loaded_model_outlives_its_source(tmp_path):
    case = CASES["transformer-lm"]
    model = hf_gpt2_port.load(case.copy(tmp_path / "in"))
    path = tmp_path / "in" / "model.pt"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert case.error(model) < 5e-5
    assert model.lm_head.weight is model.transformer.wte.weight and not model.training
