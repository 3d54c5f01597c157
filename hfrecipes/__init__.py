"""Fine-tuning recipes for Hugging Face models."""
