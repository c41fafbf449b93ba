"""Each figure, written once for the page, the dashboard and the Python API."""
