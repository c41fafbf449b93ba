# Digits with 40% wrong labels; three families; offline, under a minute.
data: {source: digits}
noise: {kind: symmetric, rate: 0.4}
model: mlp
training: {epochs: 30, lr: 0.05}
losses: [alpha, nce_rce, moments]
