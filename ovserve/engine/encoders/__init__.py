"""Embeddings and rerank models."""
