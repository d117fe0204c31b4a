site_name: tfops
# The site is built from the root, so that a link works both there and in a clone.
docs_dir: .
site_dir: site
exclude_docs: |
  __pycache__/
  *.egg-info/
  /build/
  /dist/
  /site/
  /tests/data/
use_directory_urls: false  # so that the pages open from a disk, with no server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            # A docstring may describe several arguments in one entry.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [docs/fence_examples.py]
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: README.md
  - Guides:
      - docs/from-keras.md
      - docs/sequences.md
      - docs/keras-layers.md
      - docs/streaming.md
      - docs/speech.md
      - docs/trees.md
      - docs/spectral-norm.md
      - docs/channel-shuffle.md
      - docs/custom-layers.md
      - docs/export.md
      - docs/serving.md
      - docs/gpu.md
      - docs/distributed.md
      - docs/porting.md
  - Reference:
      - docs/reference/index.md
      - docs/reference/layers.md
      - docs/reference/raw.md
      - docs/reference/trees.md
      - docs/limits.md
      - docs/performance.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/adding-an-op.md
      - docs/how-it-works.md
