"""The shipped families. A module is named after its loss."""
