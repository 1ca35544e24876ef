name: rankpick
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - quarto>=1.6
  - pip
  - pip:
      # The main libraries for notebooks. pyproject.toml has those that rankpick needs, with their oldest versions.
      - jupyter
      - papermill
      - numpy
      - pandas
      - tensorly
      - tensorly-viz  # tlviz
      - seaborn
      - joblib
      - rfc3987  # otherwise jsonschema loads a parser that delays each run by 2 s
      - --editable .[dev]
