# A 20-layer ResNet with every convolution capped at 2, trained with crops and flips.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.Classifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.CifarResNet
      init_args:
        depth: 20
    lr: 0.003
data:
  class_path: lightning_spectral.recipes.CIFAR10Data
  init_args:
    root: data
    batch_size: 128
    augment: true
moment_sharp:
  max_norm: 2.0
  exclude: [network.head]
audit:
  every_n_steps: 200
trainer:
  max_epochs: 10
