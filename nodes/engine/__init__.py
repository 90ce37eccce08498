"""The packed layer: its storage, its matmul, its LoRAs, and where its weight lies."""
