"""Each part of the proof refuses a module that only that part can tell from GPT-2."""

import math

import torch

import hf_gpt2_port
from tests.live.test_tracing import Around
from tests.support.cases import refusal
from tests.support.models import IDS, book_model, gpt2

DEPENDS = "depends on the input's length"


def test_an_infinite_logit_on_a_long_input(out):
    def forward(self, ids):
        logits = self.inner(ids)
        logits[:, 10:, 3] = -math.inf
        return logits

    assert DEPENDS in refusal(Around(book_model(), forward), out)


def test_a_module_that_returns_the_last_position_is_tried_on_short_inputs(out):
    def forward(self, ids):
        return self.inner(ids)[:, -1:] * (1.1 if ids.shape[1] == 2 else 1)

    assert DEPENDS in refusal(Around(book_model(), forward), out)


def test_names_that_fit_a_table_are_not_believed_against_the_module():
    model = book_model()
    model.tok_emb.register_forward_hook(lambda module, ids, vectors: 2 * vectors)
    assert torch.allclose(hf_gpt2_port.load(model)(IDS).logits, model(IDS), atol=1e-4)


def test_the_hidden_state_of_a_module_without_a_head_is_compared(out):
    model = gpt2(n_positions=32).transformer
    model.ln_f.register_forward_hook(
        lambda module, inputs, hidden: hidden + 1e-4 if hidden.shape[1] == 32 else hidden
    )
    assert DEPENDS in refusal(model, out)
