"""Write class directories for the tutorial, with 30% of the training labels wrong.

Usage: python sample_photos.py DIRECTORY

The images are the UCI handwritten digits (Alpaydin and Kaynak) that ship with scikit-learn.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

digits, rng = load_digits(n_class=5), np.random.default_rng(0)
for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    split = "test" if index % 5 == 0 else "train"
    is_flipped = split == "train" and rng.random() < 0.3
    noisy_label = (label + rng.integers(1, 5)) % 5 if is_flipped else label
    file = Path(sys.argv[1], split, str(noisy_label), f"{label}-{index}.png")
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 15).astype(np.uint8)).resize((32, 32)).save(file)
