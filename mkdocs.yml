site_name: covey
site_description: Federated learning and analytics from short typed programs
site_dir: build/manual
use_directory_urls: false  # so that the pages also open from the disk
exclude_docs: /generate/
hooks: [docs/generate/hooks.py]

theme:
  name: material
  font: false  # the pages fetch nothing from outside
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start here:
      - From a PyTorch recipe: pytorch.md
      - Hospitals with tables: hospitals.md
      - Fine-tuning a language model: language-models.md
  - Guides:
      - Jobs and data: training.md
      - Models: models.md
      - Algorithms: algorithms.md
      - Aggregators: aggregators.md
      - Evaluation: evaluation.md
      - Runs and reports: runs.md
      - Studies: studies.md
      - Statistics for a paper: statistics.md
      - Reproducing the stroke trial: stroke-trial.md
      - Heart disease at four hospitals: heart-disease.md
      - Tables: tables.md
      - Boosted trees: trees.md
      - Validating a prediction model: validation.md
      - Disclosure rules: disclosure.md
      - Statistics in Python: analytics.md
      - Privacy: privacy.md
      - Scale: scale.md
      - Deployment: deployment.md
      - Running a site: sites.md
      - The owner's console: console.md
      - A site's tables: site-data.md
      - For IT staff: site-it.md
      - Writing an algorithm: tutorial.md
      - From Flower, FLARE, TFF or DataSHIELD: switching.md
  - Concepts:
      - Language: language.md
      - Compiler and simulator: compiler.md
      - Threat model: threat-model.md
      - Protocol: protocol.md
      - Formats: formats.md
      - Architecture: architecture.md
      - Measured results: results.md
  - Reference:
      - Overview: reference.md  # docs/generate/hooks.py adds the generated pages after this one
      - Compatibility and limits: compatibility.md
      - Changelog: changelog.md
