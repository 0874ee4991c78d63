repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        language: python
        additional_dependencies: [ruff==0.17.8]
        entry: ruff check --fix --force-exclude
        types: [python]
      - id: ruff-format
        name: ruff format
        language: python
        additional_dependencies: [ruff==0.17.8]
        entry: ruff format --force-exclude
        types: [python]
      - id: clang-format
        name: clang-format
        language: python
        additional_dependencies: [clang-format==23.1.5]
        entry: clang-format -i
        files: \.(h|cpp|cu|cuh)$
