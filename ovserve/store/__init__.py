"""Model folders: fetch and export them, read what they say, and keep a repository of them."""
