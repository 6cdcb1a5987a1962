"""A program's own dataset around a loader."""

import torch


class Wrapped(torch.utils.data.IterableDataset):
    """Gives the batches of a loader, or of one that a function makes for each pass."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader() if callable(self.loader) else self.loader)
