"""Rendering a run as terminal text, CSV, Markdown or HTML."""
