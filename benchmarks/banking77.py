"""python -m benchmarks.banking77 DIRECTORY: sentence embeddings with 30% flipped labels.

DIRECTORY holds train.csv and test.csv of Banking77, which is `banking_data` in
github.com/PolyAI-LDN/task-specific-datasets. The embeddings are computed once.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import tuner
from benchmarks.rivals import print_comparison

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@torch.inference_mode()
def embed_texts(texts: list[str]) -> np.ndarray:
    """Return the unit-length mean of each text's token embeddings."""
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    embeddings = np.zeros((len(texts), model.config.hidden_size), np.float32)
    by_length = np.argsort([len(text) for text in texts])
    for batch in np.array_split(by_length, len(texts) // 64):
        inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt")
        total = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        embeddings[batch] = torch.nn.functional.normalize(total).numpy()
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/out/banking77"))
    arguments = parser.parse_args()
    source, home = arguments.output.absolute() / "embeddings.npz", arguments.output / "home"
    if not source.exists():
        arrays = {}
        for split in ("train", "test"):
            with (arguments.directory / f"{split}.csv").open(newline="", encoding="utf-8") as file:
                rows = list(csv.DictReader(file))
            arrays[f"x_{split}"] = embed_texts([row["text"] for row in rows])
            arrays[f"y_{split}"] = np.array([row["category"] for row in rows])
        source.parent.mkdir(parents=True, exist_ok=True)
        np.savez(source, **arrays)
    data = {"source": str(source), "test_labels": "clean"}
    study = {"name": "banking77", "data": data, "noise": {"kind": "symmetric", "rate": 0.3}}
    print_comparison(tuner.run(study, arguments.set, home=home).study, home)


if __name__ == "__main__":
    main()
