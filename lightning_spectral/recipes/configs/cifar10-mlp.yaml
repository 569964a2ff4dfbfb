# Six dense layers (3072, five of 512, 10), each capped at 2.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.Classifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.ImageMLP
    lr: 0.001
data:
  class_path: lightning_spectral.recipes.CIFAR10Data
  init_args:
    root: data
    batch_size: 128
moment_sharp:
  max_norm: 2.0
audit:
  every_n_steps: 200
trainer:
  max_epochs: 3
