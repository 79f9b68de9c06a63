# The manual as a site: `make docs` builds it into build/site.
site_name: Shardkeep
site_description: Checkpoints for large-model training
site_dir: build/site
use_directory_urls: false # So that the site also works when it is opened from a disk.

theme:
  name: material
  font: false # The site makes no request to another host.
  icon:
    logo: material/layers-triple
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [style.css]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # It reads the sources, and imports nothing.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - install.md
      - recipes.md
      - Moving from other systems: moving.md
      - glossary.md
  - Training:
      - usage.md
      - state.md
      - retention.md
      - Loading and reading: loading.md
      - ranks.md
      - data.md
      - Overlapping saves: overlap.md
      - gpu.md
  - Frameworks:
      - huggingface.md
      - Trainers: trainers.md
      - Accelerate: accelerate.md
      - DeepSpeed: deepspeed.md
      - megatron.md
      - Tensor subclasses and torchao: subclasses.md
      - PaddlePaddle: paddle.md
      - PaddleNLP: paddlenlp.md
      - Your own types and frameworks: adapters.md
      - C++: cpp.md
  - Failures and clusters:
      - Crashes and preemption: crashes.md
      - safety.md
      - nodes.md
      - object-stores.md
  - Files and formats:
      - The shardkeep program: program.md
      - Reading other formats: foreign.md
      - export.md
      - quantized.md
      - paddle-files.md
      - guides.md
      - format.md
  - API reference:
      - shardkeep: api/shardkeep.md
      - shardkeep.adapters: api/adapters.md
      - shardkeep.transformers: api/transformers.md
      - shardkeep.accelerate: api/accelerate.md
      - shardkeep.lightning: api/lightning.md
      - shardkeep.megatron: api/megatron.md
      - shardkeep.paddlenlp: api/paddlenlp.md
      - shardkeep.dcp: api/dcp.md
  - Background:
      - benchmarks.md
      - A trillion parameters: scale.md
      - architecture.md
