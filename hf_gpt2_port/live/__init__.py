"""A model as code: building it from the user's file, running it, and tracing it."""
