"""Wrappers that bring an environment's actions and masks into a form that a policy can use."""
