"""One module for each trainer's conventions. docs/adding-a-format.md explains how to write one."""
