site_name: actiondist
site_description: Action masking and constrained action distributions for PyTorch, RLlib and Stable-Baselines3
theme:
  name: material
  font: false
use_directory_urls: false  # so that the links work when site/index.html is opened from disk
extra_css: [style.css]
nav:
  - Quick start: index.md
  - heads.md
  - Recipes:
      - recipes/action-masking.md
      - recipes/legal-pairs.md
      - recipes/logits.md
      - ordinal.md
      - recipes/force.md
      - recipes/dependent-choices.md
      - recipes/hybrid.md
      - recipes/limits.md
      - recipes/constraints.md
      - recipes/matching.md
      - recipes/shares.md
      - recipes/many-actions.md
      - recipes/tokens.md
      - recipes/search-targets.md
      - recipes/imitation.md
      - recipes/imitation-rllib.md
      - own-head.md
  - Frameworks:
      - support.md
      - rllib.md
      - frameworks.md
      - tianshou.md
      - serving.md
  - Examples and studies:
      - demo.md
      - rostering.md
      - limit-study.md
  - Reference:
      - masks.md
      - guarantees.md
      - performance.md
      - api.md
      - changes.md
  - contributing.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [distributions, adapters]
          options:
            show_source: false
            show_bases: false
            show_root_heading: true
            merge_init_into_class: true
