import numpy as np


def spread(u):
    """The mean and the standard deviation of each row."""
    mean = u.sum(axis=1) / u.shape[1]
    return mean, np.sqrt(((u - mean[:, None]) ** 2).sum(axis=1) / u.shape[1])
