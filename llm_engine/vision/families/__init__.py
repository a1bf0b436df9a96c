"""The families that take images. Each joins Transformers' own tower, projector and image processor."""
