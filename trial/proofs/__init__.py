"""The steps that show that the GPU path is right."""
