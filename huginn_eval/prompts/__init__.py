"""The pairs of prompts that come with the package."""
