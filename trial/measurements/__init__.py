"""The steps that time the GPU path."""
