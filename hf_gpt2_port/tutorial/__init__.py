"""For readers of "Build a Large Language Model (From Scratch)": its names, and its behaviour."""
