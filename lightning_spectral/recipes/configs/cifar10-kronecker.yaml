# An MLP whose 1024-to-1024 projection is a sum of 4 Kronecker products, under the Ky Fan penalty.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.Classifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.KroneckerMLP
      init_args:
        width: 1024
        summands: 4
    lr: 0.001
data:
  class_path: lightning_spectral.recipes.CIFAR10Data
  init_args:
    root: data
    batch_size: 128
ky_fan:
  ks: [1, 8, 32]
  include: [network.kron]
audit:
  every_n_steps: 200
trainer:
  max_epochs: 3
