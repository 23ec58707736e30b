"""transformers' Trainer, in full or with LoRA. Usage: trainer.py MODEL TEXT_FILE OUT [--lora]"""

import sys
from pathlib import Path

import transformers

import overspill

source, text_file, out = sys.argv[1:4]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
tokens = tokenizer(Path(text_file).read_text(), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 128, 128)]

model = overspill.load(source, gpu="1GiB", ram="1GiB")
if "--lora" in sys.argv:
    import peft

    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )

arguments = transformers.TrainingArguments(
    out, max_steps=10, per_device_train_batch_size=2, gradient_checkpointing=True, logging_steps=1
)
trainer = overspill.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
