site_name: shmvec
site_description: Step reinforcement-learning envs in worker processes, through shared memory
use_directory_urls: false  # So that the built site also works from a folder.

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from a CDN.

exclude_docs: |
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Using shmvec:
      - guide.md
      - moving.md
      - training.md
      - resuming.md
      - options.md
      - troubleshooting.md
      - recipes.md
  - Going further:
      - rollouts.md
      - envs.md
      - systems.md
  - Reference:
      - api.md
      - performance.md
      - design.md

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false
