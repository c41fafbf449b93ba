"""Readers that list a source's images and labels, leaving the pixels for later."""
