"""The study file: its schema, its defaults and the presets."""
