# Fashion-MNIST at a size that a laptop tunes in minutes: 10,000 training and 5,000 validation images.
name: small-task
data: {source: fashion-mnist, limit: 10000, holdout: 0.33333}
noise: {kind: symmetric, rate: 0.4}
model: mlp
training: {epochs: 40, lr: 0.05}
