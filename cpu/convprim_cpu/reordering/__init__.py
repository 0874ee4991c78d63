"""Copies of views into other orders, and the choice of those that repay one."""
