site_name: symfuse
strict: true
use_directory_urls: false # The site then works from disk too.
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, symfuse]

nav:
  - index.md
  - tutorial.md
  - Guides: [serving.md, training.md, moe.md, aiter.md, benchmarking.md, kernels.md]
  - Reference:
      - api.md
      - reference.md
      - backend.md
      - vllm.md
      - sglang.md
      - formats.md
      - experts.md
      - matmul.md
      - autograd.md
      - compile.md
      - launching.md
      - nodes.md
      - benchmarks.md
      - doctor.md
      - report.md
      - environment.md
      - hardware.md
      - troubleshooting.md
      - glossary.md
  - Design and evidence: [design.md, performance.md, evidence.md, development.md]

not_in_nav: read-me.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
