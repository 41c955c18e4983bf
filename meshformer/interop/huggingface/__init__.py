"""Models in Hugging Face's format, without PyTorch or transformers."""
