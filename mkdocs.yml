site_name: fast-transformers-next
site_description: Swappable attention for PyTorch, on native CPU kernels

# The site loads nothing from the network, and its links work when opened from disk.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]

nav:
  - Overview: index.md
  - Start:
      - install.md
      - attention.md
      - examples.md
      - command-line.md
      - migrating.md
  - Use:
      - masks.md
      - language-models.md
      - long-texts.md
      - generation.md
      - gated-attention.md
      - functional.md
      - events.md
      - classic.md
      - accelerate.md
      - quantize.md
      - huggingface.md
  - Scale:
      - backends.md
      - performance.md
      - compile.md
      - gpu.md
      - distributed.md
  - Extend:
      - custom-attention.md
      - architecture.md
      - kernels.md
  - API reference:
      - api/functional.md
      - api/attention.md
      - api/models.md
      - api/recurrent.md
      - api/tools.md
      - api/low-level.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
