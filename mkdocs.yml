site_name: jaxelm
theme: readthedocs
nav:
  - Getting started: index.md
  - Which method: choosing.md
  - Tables: tables.md
  - The extreme learning machine: elm.md
  - How fit_rbf works: rbf.md
  - Rules and exceptions: rules.md
  - Differential equations: equations.md
  - Scattered data: scattered.md
  - Training: training.md
  - Sweeps and gradients: sweeps.md
  - Precision and statuses: precision.md
  - Uncertainty: uncertainty.md
  - Large data: large-data.md
  - Files: files.md
  - scikit-learn: scikit-learn.md
  - Your own basis: own-basis.md
  - Classical methods: classical.md
  - Gallery: gallery.md
  - Accuracy: accuracy.md
  - Speed: benchmarks.md
  - API: api.md
  - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_if_no_docstring: false
            show_root_heading: true
            show_source: false
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
