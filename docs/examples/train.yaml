trainable: train.py:train
losses: [alpha]
search:
  tune:
    lr: {bounds: [0.001, 0.1], scale: log}
