site_name: symfuse
strict: true
use_directory_urls: false # The site then works from disk too.
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, symfuse]

nav:
  - aiter.md
  - api.md
  - autograd.md
  - backend.md
  - benchmarks.md
  - compile.md
  - design.md
  - development.md
  - doctor.md
  - evidence.md
  - experts.md
  - formats.md
  - hardware.md
  - kernels.md
  - launching.md
  - matmul.md
  - moe.md
  - nodes.md
  - performance.md
  - reference.md
  - report.md
  - serving.md
  - sglang.md
  - training.md
  - troubleshooting.md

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
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warnings: false }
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
