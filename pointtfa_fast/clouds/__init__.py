"""From point clouds and class names to embeddings."""
