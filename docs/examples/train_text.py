"""A Hugging Face Trainer on text. Run: tuner run train_text.yaml

It needs `transformers` and `accelerate`. The task is to tell which of four standard-library
modules a docstring line comes from, with 30% wrong labels. Replace `load_texts` with your data.
"""

import importlib
import inspect
import random

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["statistics", "threading", "decimal", "typing"]


def load_texts():
    rng, examples = random.Random(0), []
    for label, name in enumerate(MODULES):
        docstrings = map(inspect.getdoc, vars(importlib.import_module(name)).values())
        lines = {line for text in docstrings if text for line in text.splitlines()}
        for line in rng.sample(sorted(line for line in lines if len(line) > 40), 40):
            offset = rng.randrange(1, len(MODULES)) if rng.random() < 0.3 else 0
            examples.append((line, (label + offset) % len(MODULES)))
    rng.shuffle(examples)
    return examples


def train(trial):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = [{**tokenizer(text), "label": label} for text, label in load_texts()]

    def compute_metrics(output):
        accuracy = 100 * (output.predictions.argmax(1) == output.label_ids).mean()
        trial.report_score(round(trainer.state.epoch), accuracy)
        return {"accuracy": accuracy}

    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(MODULES)),
        TrainingArguments(
            trial.checkpoint_directory,
            seed=trial.seed,
            learning_rate=1e-4,
            num_train_epochs=2,
            per_device_train_batch_size=16,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            disable_tqdm=True,
        ),
        train_dataset=examples[:112],
        eval_dataset=examples[112:],
        processing_class=tokenizer,
        compute_loss_func=lambda outputs, labels, **_: trial.loss(outputs.logits, labels),
        compute_metrics=compute_metrics,
    )
    trainer.train(get_last_checkpoint(trial.checkpoint_directory))
    return trainer.evaluate()["eval_accuracy"]
