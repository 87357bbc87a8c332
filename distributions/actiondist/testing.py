"""Holding a head of your own to the promises that ours keep."""

from actiondist._check_head import check_head

__all__ = ["check_head"]
