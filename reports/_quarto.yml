# How each report is rendered. A run directory gets a copy of this file and of the files that it names, which are
# looked for here and then among those that ship with rankpick.
template-version: 2  # of the notebooks and templates that `rankpick init` wrote with this file
project:
  type: default
  render: [report.ipynb]

execute:
  enabled: false  # papermill has already run the notebook
  echo: false
  warning: false

from: markdown-smart  # keeps users' quotes and dashes as they typed them
bibliography: references.bib
citeproc: true
link-citations: true

crossref:
  title-delim: "."
  subref-labels: alpha a
filters:
  - {at: pre-ast, path: assets/structure.lua}
  - {at: post-render, path: assets/supplement.lua}
  - {at: post-render, path: assets/literal.lua}

format:
  html:
    theme: none
    minimal: true
    css: theme.css
    embed-resources: true
    html-math-method: mathml
    toc: true
    toc-depth: 2
    toc-title: Contents
    include-before-body:
      text: <a class="index-link" href="../index.html">All reports</a>
    scripts: [assets/datatables/License.txt, assets/datatables/dataTables.min.js, assets/report.js]
  typst:
    subtitle: Supplementary information
    papersize: a4
    margin: {x: 2.2cm, y: 2.2cm}
    fontsize: 10pt
    include-before-body: assets/supplement.typ
  docx:
    subtitle: Supplementary information
    reference-doc: assets/reference.docx
