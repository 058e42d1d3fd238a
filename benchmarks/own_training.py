"""A training script for OwnModel. Its one argument is the width and the layers, as "(768, 12)"."""

import sys
from ast import literal_eval

import torch

from benchmarks.own_model import OwnModel

if __name__ == "__main__":
    model = OwnModel(*literal_eval(sys.argv[1]))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        ids = torch.randint(50257, (8, 1024))
        torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
