# In reading order, which is not the order of the folders' names.
website:
  sidebar:
    contents:
      - index.ipynb
      - { section: Tutorials, contents: "tutorials/*" }
      - 00_device.ipynb
      - 01_files.ipynb
      - 01a_together.ipynb
      - 02_jobs.ipynb
      - 03_progress.ipynb
      - 04_spellings.ipynb
      - { section: The kernel, contents: "kernel/*" }
      - { section: The method, contents: "method/*" }
      - { section: Data, contents: "data/*" }
      - { section: Your own job, contents: "app/*" }
      - { section: The paper, contents: "paper/*" }
      - 60_cli.ipynb
