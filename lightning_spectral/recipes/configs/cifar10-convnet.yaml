# Four 3x3 convolutions, each capped at 2, and an uncapped head.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.Classifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.ConvNet
    lr: 0.003
data:
  class_path: lightning_spectral.recipes.CIFAR10Data
  init_args:
    root: data
    batch_size: 128
moment_sharp:
  max_norm: 2.0
  exclude: [network.head]
audit:
  every_n_steps: 200
trainer:
  max_epochs: 2
