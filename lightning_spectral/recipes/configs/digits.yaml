# The demo: a small Kronecker MLP on 8x8 digits under all three callbacks. Needs no download.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.Classifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.KroneckerMLP
      init_args:
        width: 256
        input_shape: [1, 8, 8]
        mean: [0.305]
        std: [0.376]
    lr: 0.005
data:
  class_path: lightning_spectral.recipes.DigitsData
moment_sharp:
  max_norm: 2.0
ky_fan:
  include: [network.kron]
audit:
  every_n_steps: 10
trainer:
  max_epochs: 15
  log_every_n_steps: 5
  devices: 1
