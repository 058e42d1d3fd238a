"""Training runs around the trained cases, with data that is drawn from the models themselves."""

import shutil
from functools import cache

import numpy as np
import torch
from torch.nn import functional

import hf_gpt2_port
from tests.support.cases import CASES

CHARACTER_CASE = CASES["nanogpt-char"]


@cache
def stock(name):
    return hf_gpt2_port.load(CASES[name].source, pad_vocab=False)


@cache
def drawn(name="nanogpt-char", count=6000):
    """Ids that the model finds likely, as its own validation data would be."""
    model, generator = stock(name), torch.Generator().manual_seed(0)
    ids = torch.ones(30, 1, dtype=torch.long)
    with torch.no_grad():
        while ids.numel() < count:
            logits = model(ids[:, 1 - model.config.n_positions :]).logits[:, -1]
            ids = torch.cat([ids, logits.softmax(-1).multinomial(1, generator=generator)], 1)
    return ids.flatten().numpy().astype(np.uint16)


def loss_of(model, windows):
    """Stock transformers' loss, and the number of tokens that it is on."""
    total = count = 0
    with torch.no_grad():
        for window in windows:
            ids = torch.tensor(np.array(window, np.int64))
            logits = model(ids[None, :-1]).logits[0]
            total += functional.cross_entropy(logits, ids[1:], reduction="sum").item()
            count += len(ids) - 1
    return total / count, count


def cut(ids, length):
    return [ids[n : n + length] for n in range(0, len(ids) - 1, length)]


@cache
def nanogpts_loss():
    """What estimate_loss() gives for 20 batches of 12 windows."""
    ids, model = drawn(), stock("nanogpt-char")
    length = model.config.n_positions + 1
    starts = np.random.default_rng(0).integers(len(ids) - length, size=240)
    return loss_of(model, [ids[n : n + length] for n in starts])[0]


def nanogpt_checkout(folder, scale=1.0, **entries):
    """Returns ckpt.pt. A fork that multiplies its scores by `scale` learns smaller queries."""
    path = CHARACTER_CASE.copy(folder)
    drawn().tofile(folder / "data/shakespeare_char/val.bin")
    saved = torch.load(path)
    for name, tensor in saved["model"].items():
        if ".c_attn." in name:
            tensor[: len(tensor) // 3] /= scale
    saved["config"] |= {"eval_iters": 20, "batch_size": 12}
    torch.save(saved | {"best_val_loss": torch.tensor(nanogpts_loss())} | entries, path)
    return path


def numbered_run(folder, steps):
    """A nanoGPT run that kept each save. Returns their folder."""
    path = nanogpt_checkout(folder)
    saved = torch.load(path)
    for step in steps:
        torch.save(saved | {"iter_num": step}, path.with_name(f"ckpt_{step}.pt"))
    path.unlink()
    return path.parent


def copies(name, folder, *places):
    """The files of a case, once in each of these subfolders."""
    for place in places:
        shutil.copytree(CASES[name].folder, folder / place, dirs_exist_ok=True)
    return folder
