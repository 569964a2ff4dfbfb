# A character-level transformer on any text file (--data.path), with every hidden matrix capped at 2.
seed_everything: 0
model:
  class_path: lightning_spectral.recipes.LanguageModel
  init_args:
    network:
      class_path: lightning_spectral.recipes.CharTransformer
    optimizer: adamw
    lr: 0.01
data:
  class_path: lightning_spectral.recipes.TextData
  init_args:
    path: input.txt
    batch_size: 32
moment_sharp:
  max_norm: 2.0
  exclude: [network.head]
audit:
  every_n_steps: 200
trainer:
  max_steps: 600
  val_check_interval: 200
  check_val_every_n_epoch: null  # Validation counts steps, since an epoch's length depends on the file.
  limit_val_batches: 100
  log_every_n_steps: 10
