"""Strict reading of YAML, JSON and dotenv files, with a line number for each mistake."""
