"""A plain PyTorch loop, with two lines changed. Usage: plain_loop.py MODEL TEXT_FILE OUT"""

import sys
from pathlib import Path

import torch
import transformers

import overspill

source, text_file, out = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
tokens = tokenizer(Path(text_file).read_text(), return_tensors="pt").input_ids

model = overspill.load(source, gpu="1GiB", ram="1GiB")  # In place of from_pretrained.
optimizer = overspill.AdamW(model.parameters(), lr=5e-5)  # In place of torch.optim.AdamW.

model.train()
model.gradient_checkpointing_enable()
for batch in tokens[:, : 10 * 128].to(model.device).split(128, dim=1):
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")

model.save_pretrained(out)
print(overspill.report(model))
