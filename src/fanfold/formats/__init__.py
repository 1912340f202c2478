"""Reading text, YAML, JSON, TOML, tables and prompt files, with limits and line numbers."""
