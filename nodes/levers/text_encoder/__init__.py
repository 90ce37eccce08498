"""A quicker text encoder, from any loader: 16-bit products, and blocks that are fetched whole and replayed."""
