"""The summary's classes, under the names by which programs import them and pickles find them."""

from lightning_cudatime.model.schema import *  # noqa: F403
from lightning_cudatime.model.schema import PhaseTimes

Leg = PhaseTimes
