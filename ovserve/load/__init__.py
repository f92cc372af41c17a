"""A load client for any OpenAI-compatible server: requests, traffic and their figures."""
