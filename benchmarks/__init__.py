"""Time and memory of whole processes. docs/performance.md has the method and the figures."""
