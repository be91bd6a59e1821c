website:
  sidebar:
    contents:
      - index.ipynb
      - { section: Tutorials, contents: "01_tutorials/*" }
      - { section: The kernel, contents: "02_kernel/*" }
      - { section: Data, contents: "03_data/*" }
      - { section: The method, contents: "04_method/*" }
      - { section: The search, contents: "05_search/*" }
      - { section: Inputs, contents: "06_inputs/*" }
      - { section: The estimators, contents: "07_estimators/*" }
      - { section: The audit, contents: "08_audit/*" }
      - { section: The commands, contents: "09_commands/*" }
      - { section: Plumbing, contents: "10_plumbing/*" }
      - { section: Studies, contents: "11_studies/*" }
      - { section: The paper, contents: "12_paper/*" }
