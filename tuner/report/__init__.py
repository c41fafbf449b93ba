"""What is shown to people: tables, exports, plots, the page and the dashboard."""
