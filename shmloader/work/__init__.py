"""Carry out the plan's orders: the only place where the user's code runs. Nothing here knows of processes."""
