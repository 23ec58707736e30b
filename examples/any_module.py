"""Offloads a module that has nothing to do with transformers. Usage: any_module.py TRACE_FILE"""

import sys

import torch
from torch import nn

import overspill

layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(8))
model = overspill.offload(nn.Sequential(*layers), gpu="24MiB", ram="32MiB")
optimizer = overspill.AdamW(model.parameters(), lr=1e-4)

inputs = torch.randn(4, 32, 256, device=next(model.parameters()).device)
with overspill.trace(model, sys.argv[1]):
    for _ in range(5):
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f}")

print(overspill.report(model))
