"""Prints how far peak RSS rises between a job on a tiny model and the same job on a large one.

The first run stands for PyTorch's own share. Usage: measure_rss.py JOB TINY LARGE OUT BUDGET
"""

import gc
import re
import sys
from pathlib import Path

import torch
import transformers

import overspill

JOB, TINY, LARGE, OUT, BUDGET = sys.argv[1:]
TOKENS = torch.arange(16)


def load(source):
    gc.collect()
    return overspill.load(source, device="cpu", ram=BUDGET, disk=OUT).train()


def loop(source):
    model = load(source)
    model.gradient_checkpointing_enable()
    optimizer = overspill.AdamW(model.parameters())
    for _ in range(2):
        model(input_ids=TOKENS[None], labels=TOKENS[None]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(OUT)


def trainer(source):
    folder = Path(OUT, Path(source).name)
    for steps in (1, 2):
        args = transformers.TrainingArguments(
            str(folder),
            max_steps=steps,
            save_steps=1,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": TOKENS, "labels": TOKENS}]
        overspill.Trainer(load(source), args, train_dataset=data).train(steps > 1)


def peak_after(source):
    {"loop": loop, "trainer": trainer}[JOB](source)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


own = peak_after(TINY)
print(peak_after(LARGE) - own)
