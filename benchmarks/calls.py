"""What a call through Python finds imported, as in a notebook."""

import gc
from importlib import import_module

import torch
from transformers import GPT2LMHeadModel

import hf_gpt2_port
from benchmarks.sources import generate
from benchmarks.weights import CONTEXT

__all__ = ["GPT2LMHeadModel", "generate", "torch"]
globals().update({name: getattr(hf_gpt2_port, name) for name in hf_gpt2_port.__all__})
import_module("hf_gpt2_port.verification.written")
IDS = torch.arange(CONTEXT)[None]
gc.freeze()  # or a collection in a forked process would copy every page of these modules
