"""Fine-tune a pretrained encoder on MRPC with Trainer, the rmm backend and a policy file.

python examples/finetune.py
"""

import argparse
from pathlib import Path

import datasets
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--policy", default=Path(__file__).with_name("rmm.toml"))
parser.add_argument("--data", help="a folder with train.jsonl and validation.jsonl, for the hub's")
parser.add_argument("--steps", type=int, default=230)
parser.add_argument("--output", default="mrpc-model")
arguments = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
data = (
    datasets.load_dataset(arguments.data)
    if arguments.data
    else datasets.load_dataset("nyu-mll/glue", "mrpc")
)
data = data.map(
    lambda rows: tokenizer(rows["sentence1"], rows["sentence2"], truncation=True), batched=True
)

# Without problem_type, the model sets it during its first step and so compiles twice.
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    arguments.model, problem_type="single_label_classification"
)
model.compile(backend="rmm", options={"policy": arguments.policy})


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        arguments.output,
        per_device_train_batch_size=32,
        max_steps=arguments.steps,
        learning_rate=6e-5,
        save_strategy="no",
    ),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
print(trainer.evaluate())
trainer.save_model()
