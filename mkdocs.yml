site_name: parmap
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - guide.md
  - migrating.md
  - inside-hf.md
  - troubleshooting.md
  - Reference:
      - loading.md
      - csv.md
      - datasets.md
      - types.md
      - caching.md
      - incremental.md
      - backends.md
      - starting.md
      - platforms.md
      - paid-calls.md
      - scaling.md
      - streaming.md
      - hub.md
      - tokenizers.md
      - formulas.md
      - api.md
  - performance.md
  - architecture.md
markdown_extensions:
  - pymdownx.superfences
  - pycon
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
