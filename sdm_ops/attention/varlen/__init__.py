"""Self-attention for training, over packed documents."""
