"""Run the user's code where it cannot change their files. docs/safety.md says what holds where.

This guards against accidents, such as a script that empties its output folder. Hostile code can
get around it.
"""
