project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml  # needs no network
    fontsize: 0.95em
    grid:
      body-width: 1100px  # for code of 100 columns
      margin-width: 200px

website:
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
