"""All that talks to the Hugging Face Hub, in both directions."""
