site_name: cubinery
site_dir: build/site
strict: true
# So that the site also opens from a folder, though its search needs a server.
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
plugins:
  # By default, "(varlen)" and "cubinery.gemm" would each be one word.
  - search: {separator: '[\s\-,.:;=()\[\]/"]+'}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: {permalink: true, toc_depth: 3}]

nav:
  - Home: index.md
  - performance.md
  - Guides:
      - guides/first-wheel.md
      - guides/hugging-face.md
      - guides/quantized.md
      - guides/deep-gemm.md
      - guides/epilogue.md
      - guides/library.md
      - guides/release.md
      - guides/c.md
  - Reference:
      - reference/python.md
      - reference/torch.md
      - reference/epilogues.md
      - reference/compat.md
      - reference/commands.md
      - reference/manifest.md
      - reference/operations.md
      - reference/runtime.md
      - reference/models.md
      - reference/your-kernels.md
      - reference/providers.md
      - reference/builds.md
      - reference/verification.md
      - reference/stored-format.md
  - Internals:
      - architecture.md
      - kernels.md
      - contributing.md
