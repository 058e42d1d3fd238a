"""What people do with a converted folder, in the transformers that is installed."""

import logging
import warnings

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Model, pipeline

import hf_gpt2_port
from tests.support.cases import CASES, for_cases
from tests.support.models import needs_recent_libraries


@for_cases("transformer-lm", "openai-tf-half", "nanogpt-char", "megatron-v2")
@needs_recent_libraries
def test_loading_and_generating_warn_of_nothing(case, out, caplog, monkeypatch):
    hf_gpt2_port.convert(case.source, out)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING):
        GPT2Model.from_pretrained(out)
        inputs = AutoTokenizer.from_pretrained(out)("To be", return_tensors="pt")
        AutoModelForCausalLM.from_pretrained(out).generate(**inputs)
        pipeline("text-generation", str(out))("To be")
    assert not caplog.messages


@for_cases("transformer-lm", "openai-tf")
def test_a_batch_generates_what_its_texts_do_alone(case, out):
    hf_gpt2_port.convert(case.source, out)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(out),
        AutoTokenizer.from_pretrained(out, padding_side="left"),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def continuations(texts):
        return model.generate(
            **tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=6
        )[:, -6:].tolist()

    texts = ["To be", "My lord, the King is here"]
    assert continuations(texts) == [continuations([text])[0] for text in texts]


def test_teaching_a_new_token_the_usual_way_never_generates_padding(out):
    hf_gpt2_port.convert(CASES["transformer-lm"].source, out)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    tokenizer.add_tokens(["<scene>"])
    model.resize_token_embeddings(len(tokenizer))
    ids = tokenizer("To be <scene> or <scene>", return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(30):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert model(ids).logits.softmax(-1)[..., 250:50257].sum(-1).max() > 1e-3
    generated = model.generate(ids, output_scores=True, return_dict_in_generate=True)
    assert not torch.stack(generated.scores).softmax(-1)[..., 250:50257].any()


def test_fine_tuning_learns_new_tokens_and_leaves_the_padding_inert(out, tmp_path):
    assert (
        "mean of the first 250"
        in hf_gpt2_port.convert(CASES["transformer-lm"].source, out).limits[0]
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    added = tokenizer.add_tokens(["<scene>", "<act>"])
    rows = model.resize_token_embeddings(len(tokenizer)).weight.data
    rows[-added:] = rows[:250].mean(0)
    examples = [
        tokenizer(text)
        for text in ("To be <scene><endoftext>", "My lord the King <act><endoftext>")
    ]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    batch = collate(examples)
    assert (batch["labels"] == tokenizer.eos_token_id).sum() == 2
    before = model(**batch).loss.item()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=20, learning_rate=3e-3, save_strategy="no", use_cpu=True
    )
    transformers.Trainer(model, arguments, train_dataset=examples, data_collator=collate).train()
    for dtype in (torch.float32, torch.bfloat16):
        result = model.to(dtype).eval()(**batch)
        assert result.loss < before / 1.5
        assert result.logits.float().softmax(-1)[..., 250:50257].sum(-1).max() < 1e-6
