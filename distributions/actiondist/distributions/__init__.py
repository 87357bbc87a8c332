"""Distributions: what to draw, and how likely it was. They hold no weights and no mask."""
