"""Masks: the one place that decides what their forms mean."""
