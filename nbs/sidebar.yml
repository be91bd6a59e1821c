website:
  sidebar:
    contents:
      - index.ipynb
      - { section: Start here, contents: "1_start/*" }
      - section: The method
        contents:
          - auto: "2_method/*.ipynb"
          - { section: "Appendix: speed", contents: "2_method/speed/*" }
      - section: The kernel
        contents:
          - auto: "3_kernel/*.ipynb"
          - { section: "Appendix: the CPU", contents: "3_kernel/cpu/*" }
      - { section: Data, contents: "4_data/*" }
      - { section: Your own job, contents: "5_app/*" }
      - { section: The paper, contents: "6_paper/*" }
      - { section: Plumbing, contents: "plumbing/*" }
      - { section: Appendix, contents: "7_appendix/*" }
