"""Heads: from a network's output and a mask to final logits, and from those to a distribution."""
