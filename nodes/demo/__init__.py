"""The small trained model."""
