site_name: jaxelm
theme: readthedocs
extra_css: [style.css]
exclude_docs: "*.py*"
nav:
  - Start:
      - Getting started: index.md
      - Tutorial: tutorial.md
      - Which method: choosing.md
      - Gallery: gallery.md
  - Models:
      - Extreme learning machines: elm.md
      - RBF networks: rbf.md
      - Rules and exceptions: rules.md
      - Differential equations: equations.md
      - Scattered data: scattered.md
      - Classical methods: classical.md
      - Your own basis: own-basis.md
  - Tasks:
      - Tables: tables.md
      - Sweeps and gradients: sweeps.md
      - Training by gradient: training.md
      - Trusting a result: precision.md
      - Uncertainty: uncertainty.md
      - Large data: large-data.md
      - Files: files.md
      - scikit-learn: scikit-learn.md
  - Reference:
      - API: api.md
      - Accuracy: accuracy.md
      - Speed: benchmarks.md
      - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstring_examples.py]
            heading_level: 3
            show_if_no_docstring: false
            show_root_heading: true
            show_source: false
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false
