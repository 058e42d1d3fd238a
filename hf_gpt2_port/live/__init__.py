"""A module in memory can be run, which settles what a file leaves open."""
