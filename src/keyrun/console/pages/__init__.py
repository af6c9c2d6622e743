"""One module for each group of pages. Each calls operations, and renders their values."""
