site_name: lightning_marglik
nav:
  - index.md
  - method.md
  - decay.md
  - hyperparameters.md
  - augmentation.md
  - relevance.md
  - wrong-labels.md
  - losses.md
  - estimators.md
  - reading.md
  - trainer.md
  - packages.md
  - ddp.md
  - assessing.md
  - after-training.md
  - shipping.md
  - benchmarks.md
  - architecture.md
  - api.md
  - bibliography.md
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
