"""Acting from a trained network, and exporting it, whichever framework trained it."""
