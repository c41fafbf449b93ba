# The α-loss slides: CIFAR-10, symmetric noise, AugMix, scored by mCE.
data: {source: cifar10, holdout: 0.1}
noise: {kind: symmetric, rate: 0.2, exact: false}
model: wrn-40-2
training:
  epochs: 100
  lr: 0.1
  final_lr: 0.000001
  schedule: cosine
  weight_decay: 0.0005
  augment: flip_crop
  augmix: true
  normalize: half
  keep: last
losses: [alpha, nce_rce]
search: {strategy: grid, tune: [], score: noisy, images: corrupted, extra_seeds: 0}
# Give the directory of the published CIFAR-10-C files to compare with the slides' figures.
corruptions: generate
sweep: {rates: [0, 0.1, 0.2, 0.3, 0.4], published: slides_augmix}
