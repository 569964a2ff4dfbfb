# A conv net with every layer capped at 1, trained with a margin loss to a certified l2 radius of 36/255.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.CertifiedClassifier
  init_args:
    network:
      class_path: lightning_spectral.recipes.PatchConvNet
    loss:
      class_path: lightning_spectral.recipes.MarginLoss
      init_args:
        margin: 1.0
        temperature: 0.25
    radius: 0.1411764705882353
    lr: 0.006
    autocast: true  # bfloat16 in training, on hardware that has instructions for it.
data:
  class_path: lightning_spectral.recipes.CIFAR10Data
  init_args:
    root: data
    batch_size: 500
moment_sharp:
  max_norm: 1.0
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 10
  num_sanity_val_steps: 0
