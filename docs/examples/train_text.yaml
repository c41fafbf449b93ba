trainable: train_text.py:train
losses: [gce]
