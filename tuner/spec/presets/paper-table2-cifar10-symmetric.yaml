# The weighted-mean paper's Table 2: CIFAR-10, symmetric noise.
data: {source: cifar10, holdout: 0.1}
noise: {kind: symmetric, rate: 0.4, exact: true}
model: cnn8
training:
  epochs: 60
  lr: 0.01
  schedule: step
  step_epochs: 20
  weight_decay: 0.005
  linear_weight_decay: 0.01
  augment: flip_crop
  padding: mean
  keep: last
losses:
  - {name: moments, label: third-0.1, fixed: {lambdas: [1, 0, -0.1]}}
  - {name: moments, label: third-0.5, fixed: {lambdas: [1, 0, -0.5]}}
  - {name: moments, label: fourth-0.05, fixed: {lambdas: [1, 0, 0, -0.05]}}
  - {name: moments, label: fourth-0.1, fixed: {lambdas: [1, 0, 0, -0.1]}}
search: {strategy: grid, tune: [], score: noisy, confirm_seeds: 5, extra_seeds: 0}
sweep: {rates: [0.2, 0.4, 0.6, 0.8], published: weighted_mean_table2}
