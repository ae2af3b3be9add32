"""The results of a run as text, Markdown, JSON, CSV, HTML and charts."""
