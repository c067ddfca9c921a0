site_name: Roundpen
site_description: A harness for LLM agents that write and run code in a sandbox
strict: true
use_directory_urls: false  # so that the pages open from disk

# The site fetches nothing. Web fonts, a `repo_url` and mkdocstrings' `inventories` would each change that.
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - index.md
  - tutorial.md
  - Run agents:
      - guides/chat.md
      - guides/python.md
      - guides/dataframes.md
      - guides/files.md
      - guides/profiles.md
      - guides/models.md
      - guides/budgets.md
      - guides/tools.md
      - guides/databases.md
      - guides/mcp.md
      - guides/sub-agents.md
      - guides/tools-from-code.md
      - guides/step-agents.md
      - guides/stirrup.md
  - Set up a sandbox:
      - guides/sandboxes.md
      - guides/local.md
      - guides/docker.md
      - guides/apptainer.md
      - guides/e2b.md
      - guides/kubernetes.md
      - guides/network.md
      - guides/packages.md
  - Work with runs:
      - guides/sources.md
      - guides/events.md
      - guides/resume.md
      - guides/replay.md
      - guides/reports.md
      - guides/scripts.md
      - guides/redaction.md
  - Measure and extend:
      - guides/benchmarks.md
      - guides/harbor.md
      - guides/questions.md
      - guides/other-agents.md
      - guides/inspect.md
      - guides/testing.md
      - guides/clients.md
      - guides/backends.md
  - Reference:
      - reference/cli.md
      - reference/config.md
      - reference/benchmarks.md
      - reference/limits.md
      - reference/formats.md
      - Python API:
          - reference/api/agents.md
          - reference/api/tools.md
          - reference/api/sandboxes.md
          - reference/api/models.md
          - reference/api/runs.md
          - reference/api/bench.md
          - reference/api/testing.md
          - reference/api/errors.md
  - How it works:
      - architecture.md
      - one-run.md
      - behaviour.md
      - guarantees.md
      - security.md
      - platforms.md
      - performance.md
      - tasks-solved.md
      - glossary.md
