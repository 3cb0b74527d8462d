site_name: prim
site_description: Higher-order differentiation on JAX
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            extensions: [docs/api_extension.py]
validation:
  anchors: warn
nav:
  - Start: index.md
  - recipes.md
  - sparse.md
  - factorizations.md
  - laplace.md
  - optimisation.md
  - high-order.md
  - rewriting.md
  - matrix-functions.md
  - rules.md
  - checking.md
  - programs.md
  - coming-from.md
  - policies.md
  - benchmarks.md
  - scale.md
  - architecture.md
  - ops.md
  - api.md
